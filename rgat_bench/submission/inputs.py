"""Checks a job's inputs before its first long run, in a process of its own."""

import os
from typing import Any, NamedTuple

from rgat_bench.errors import InputError
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.official import SAMPLES, SECONDS, obstacles
from rgat_bench.harness.plan import loaded_samples
from rgat_bench.harness.settings import BackendSettings, LoadSettings, RunSettings
from rgat_bench.runtime.hardware import describe_system
from rgat_bench.runtime.isolation import call_isolated
from rgat_bench.runtime.preflight import preflight
from rgat_bench.submission.rounds import CURRENT, SEED_NAMES

_PLACES = {"dataset_path", "model_path", "prepared"}  # what they hold counts, not where they are


class Inputs(NamedTuple):
    options: dict[str, Any]
    """For `run`."""
    user_conf: Conf
    identity: dict[str, Any]
    """All that could change a run's answers or speed, apart from LoadGen's settings."""
    unmet: list[str]
    """What even the open division demands, and the runs would lack."""
    system: dict[str, str]


def checked_inputs(run: RunSettings, closed: bool = False) -> Inputs:
    options = run.given(LoadSettings) | {"audit_conf": os.devnull}
    return call_isolated(f"{__name__}:_check", options, closed)


def _check(options: dict[str, Any], closed: bool) -> Inputs:
    given = RunSettings.of(options)
    if closed and given.is_demo:
        raise _refusal(["the demo is not IGBH; give --dataset igbh-dgl and --dataset-path"])
    setup, rules = preflight(given)
    if any(key == "mode" for *_, key in rules.user_conf.values):
        raise InputError(f"{rules.run.user_conf} sets the mode, which each step must choose itself")
    settings, dataset = setup.settings, setup.dataset
    test = rules.test_settings()
    reasons = list(obstacles(settings, dataset, setup.checkpoint_md5(), test))
    has_seeds = tuple(getattr(test, name) for name in SEED_NAMES) == CURRENT.seeds
    if not has_seeds:
        reasons.append(f"this mlcommons-loadgen lacks the seeds of {CURRENT.name}")
    if closed and reasons:
        raise _refusal(reasons)
    dataset.verify()
    system = describe_system(None if settings.ray_address else settings.device)
    chosen = {"max_batchsize", "scenario", *BackendSettings.model_fields} - _PLACES
    identity = settings.model_dump(mode="json", include=chosen) | {
        **setup.identity(),
        "system": {name: fact for name, fact in system.items() if name != "network_links"},
    }
    demands = {
        f"{SAMPLES:,} samples": loaded_samples(test, rules.sample_count) == SAMPLES,
        f"{SECONDS} s": test.min_duration_ms >= 1e3 * SECONDS,
        f"a LoadGen with the seeds of {CURRENT.name}": has_seeds,
    }
    unmet = [demand for demand, is_met in demands.items() if not is_met]
    return Inputs(options | {"tuned": None}, rules.user_conf, identity, unmet, system)


def _refusal(reasons: list[str]) -> InputError:
    return InputError(
        f"the closed division is ruled out: {'; '.join(reasons)}. "
        "--division open allows other data, weights and fan-outs, and a --quick rehearsal"
    )
