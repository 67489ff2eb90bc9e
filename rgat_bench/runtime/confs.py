"""Finds a run's conf files, and combines them with its flags into LoadGen's rules."""

from pathlib import Path
from typing import NamedTuple

from rgat_bench.harness.conf import Conf, read_conf
from rgat_bench.harness.rules import Rules
from rgat_bench.records.progress import log
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.tuned import TUNED_CONF

# LoadGen's users expect the files in the working directory to apply.
_USER_CONF, _AUDIT_CONF = Path("user.conf"), Path("audit.config")


class Confs(NamedTuple):
    user_file: Path | None
    user: Conf
    audit_file: Path | None
    audit: Conf

    def args(self) -> dict[str, str | None]:
        """Names the files that were used, for `results.json`."""
        files = {"user_conf": self.user_file, "audit_conf": self.audit_file}
        return {name: str(file) if file else None for name, file in files.items()}


def read_confs(settings: RunSettings) -> Confs:
    return Confs(*_user_conf(settings), *_audit_conf(settings))


def rules_for(given: RunSettings, confs: Confs, sample_count: int) -> Rules:
    tuned = given.presets.tuned
    is_tuned = tuned is not None and confs.user_file == tuned / TUNED_CONF
    rules = Rules(
        model_name=given.model.conf_name,
        load=given.load,
        mode=given.mode,
        user_conf=confs.user,
        audit_conf=confs.audit,
        sample_count=sample_count,
        is_demo=given.is_demo,
        is_tuned=is_tuned and (given.model.conf_name, "Offline", "target_qps") in confs.user.values,
    )
    rules.check(batches_share_work=given.sampling.sampling == "shared")
    return rules


def _user_conf(settings: RunSettings) -> tuple[Path | None, Conf]:
    model_name = settings.model.conf_name
    tuned = settings.presets.tuned
    file = settings.load.user_conf or (_USER_CONF if _USER_CONF.is_file() else None)
    conf = read_conf(file, model_name)
    if tuned and not settings.load.user_conf:
        if not conf.values:
            return tuned / TUNED_CONF, read_conf(tuned / TUNED_CONF, model_name)
        log.info("user.conf has settings, so it is used instead of the tuned one.")
    return file, conf


def _audit_conf(settings: RunSettings) -> tuple[Path | None, Conf]:
    if not (file := settings.mode.audit_conf) and _AUDIT_CONF.is_file():
        log.warning("audit.config is in the working directory, so this is a compliance run.")
        file = _AUDIT_CONF
    return file, read_conf(file, settings.model.conf_name).for_any_model()
