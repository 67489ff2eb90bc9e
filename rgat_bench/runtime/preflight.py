"""All that can refuse a run before its graph is loaded, the cheapest first."""

from pathlib import Path

from rgat_bench.backends.registry import find_backend
from rgat_bench.harness.conf import Conf, read_conf
from rgat_bench.harness.rules import Rules
from rgat_bench.harness.settings import RunSettings
from rgat_bench.progress import log
from rgat_bench.runtime.resolve import Setup, backend_name, set_up
from rgat_bench.runtime.tuned import TUNED_CONF

# LoadGen's users expect those of the working directory to apply.
_USER_CONF, _AUDIT_CONF = Path("user.conf"), Path("audit.config")


def preflight(settings: RunSettings) -> tuple[Setup, Rules]:
    (user_file, user_conf), (audit_file, audit_conf) = _user_conf(settings), _audit_conf(settings)
    given = settings.model_copy(update={"user_conf": user_file, "audit_conf": audit_file})
    if not given.ray_address:  # whose driver may lack the framework
        find_backend(backend_name(given))
    setup = set_up(given, runs_backend=not given.ray_address)
    if given.placement != "degree" and not (
        setup.settings.device == "cuda" or given.shard_features
    ):
        log.info("No rows are placed in this run, so --placement makes no difference.")
    rules = Rules(given, user_conf, audit_conf, len(setup.dataset.query_nodes))
    rules.check()
    return setup, rules


def _user_conf(settings: RunSettings) -> tuple[Path | None, Conf]:
    file = settings.user_conf or (_USER_CONF if _USER_CONF.is_file() else None)
    conf = read_conf(file, settings.model_name)
    if settings.tuned and not settings.user_conf:
        if not conf.values:
            return (file := settings.tuned / TUNED_CONF), read_conf(file, settings.model_name)
        log.info("user.conf has settings, so it is used instead of the tuned one.")
    return file, conf


def _audit_conf(settings: RunSettings) -> tuple[Path | None, Conf]:
    if not (file := settings.audit_conf) and _AUDIT_CONF.is_file():
        log.warning("audit.config is in the working directory, so this is a compliance run.")
        file = _AUDIT_CONF
    return file, read_conf(file, settings.model_name).for_any_model()
