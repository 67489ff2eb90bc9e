"""Checks a job's inputs before its first long run, in a process of its own."""

import os
from typing import Any, NamedTuple

from rgat_bench.backends.registry import find_backend
from rgat_bench.engine.resolve import resolve
from rgat_bench.errors import InputError
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.official import SAMPLES, SECONDS
from rgat_bench.harness.plan import loaded_samples
from rgat_bench.host.code import code_digest
from rgat_bench.host.hardware import describe_system
from rgat_bench.host.isolation import call_isolated
from rgat_bench.runtime.confs import read_confs, rules_for
from rgat_bench.runtime.facts import model_obstacles, obstacles, run_args
from rgat_bench.runtime.settings import RunSettings, system_options
from rgat_bench.submission.rounds import CURRENT, SEED_NAMES

_PATH_OPTIONS = {"dataset_path", "model_path", "prepared"}  # compared by content, not by path


class Inputs(NamedTuple):
    options: dict[str, Any]
    """These are keywords for `run`."""
    user_conf: Conf
    identity: dict[str, Any]
    """This holds all that could change a run's answers or speed, except LoadGen's settings."""
    unmet: list[str]
    """The runs would miss these requirements, which even the open division has."""
    system: dict[str, str]


def checked_inputs(run: RunSettings, closed: bool = False) -> Inputs:
    options = run.given() | {"audit_conf": os.devnull}
    return call_isolated(f"{__name__}:_check", options, closed)


def _check(options: dict[str, Any], closed: bool) -> Inputs:
    given = RunSettings.of(options)
    if closed and given.is_demo:
        raise _refusal(["the demo is not IGBH; give --dataset igbh-dgl and --dataset-path"])
    confs = read_confs(given)
    run = resolve(given.for_engine(), owns_process=True)
    rules = rules_for(given, confs, len(run.dataset.task.query_nodes))
    dataset = run.dataset
    if any(key == "mode" for *_, key in rules.user_conf.values):
        raise InputError(f"{confs.user_file} sets the mode, which each step must choose itself")
    test = rules.test_settings()
    reasons = list(obstacles(dataset, list(model_obstacles(run, run.checkpoint_md5())), test))
    has_seeds = tuple(getattr(test, name) for name in SEED_NAMES) == CURRENT.seeds
    if not has_seeds:
        reasons.append(f"this mlcommons-loadgen lacks the seeds of {CURRENT.name}")
    if closed and reasons:
        raise _refusal(reasons)
    dataset.verify()
    system = describe_system(None if given.scale.ray_address else run.device)
    chosen = {"max_batchsize", "scenario", *system_options(), *run.config.options} - _PATH_OPTIONS
    args = run_args(given, run.chosen_options())
    identity = {name: value for name, value in args.items() if name in chosen} | {
        **run.identity(),
        "files": [dataset.origins(), dataset.stored_checksum()],
        "code": code_digest([find_backend(run.backend_name)]),
        "system": {name: fact for name, fact in system.items() if name != "network_links"},
    }
    demands = {
        f"{SAMPLES:,} samples": loaded_samples(test, rules.sample_count) == SAMPLES,
        f"{SECONDS} s": test.min_duration_ms >= 1e3 * SECONDS,
        f"a LoadGen with the seeds of {CURRENT.name}": has_seeds,
    }
    unmet = [demand for demand, is_met in demands.items() if not is_met]
    # Each run calibrates its own target, since a tuned one may be too low by now.
    lines = rules.user_conf.values.items()
    conf = Conf({key: v for key, v in lines if not (rules.is_tuned and key[-1] == "target_qps")})
    return Inputs(options | {"tuned": None}, conf, identity, unmet, system)


def _refusal(reasons: list[str]) -> InputError:
    return InputError(
        f"the closed division is ruled out: {'; '.join(reasons)}. "
        "--division open allows other data, weights and fan-outs, and a --quick rehearsal"
    )
