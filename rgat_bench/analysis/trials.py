"""Makes the short runs of `bench`, `compare`, `tune` and `verify`, each in a process of its own."""

import logging
import math
import os
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rgat_bench.analysis.verify_result import VerifyResult
from rgat_bench.errors import InputError, RunError
from rgat_bench.files.folders import scratch_folder
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.logs import DETAIL_LOG, DetailLog
from rgat_bench.harness.result import Performance
from rgat_bench.harness.rules import MIN_QUERIES
from rgat_bench.host.isolation import call_isolated
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE
from rgat_bench.records.progress import log
from rgat_bench.runtime.result import RunResult, cautions_about, own_result
from rgat_bench.runtime.run import make_run
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.tuned import with_tuned


class Trial(NamedTuple):
    performance: Performance
    result: RunResult | None
    """This is None for another harness."""

    def speed(self, scenario: str) -> float:
        """Returns the throughput or the inverse of the latency, so that higher is better."""
        if scenario == "Offline":
            return self.performance.samples_per_second
        return 1 / self.performance.latencies["90"]

    def queries_per_second(self, scenario: str) -> float:
        """Counts what --count counts, which in Offline is samples."""
        is_offline = scenario == "Offline"
        performance = self.performance
        return performance.samples_per_second if is_offline else 1 / performance.latencies["mean"]

    def batch_size(self, default: int) -> int:
        """Returns the samples in one batch of every worker."""
        if not self.result:
            return default
        return self.result.args["max_batchsize"] * int(self.result.backend.get("workers", 1))


@dataclass
class Side:
    """Holds one set of a run's options, or another harness's command, and its trials so far."""

    options: dict[str, Any]
    scenario: str = "Offline"
    batch: int = DEFAULT_BATCH_SIZE
    """The samples in one batch of every worker, until a run has shown them."""
    command: str | None = None
    count: int = 0
    """A trial has this many queries, and by default the fewest that it can."""
    seconds: float | None = None
    """If this is set, a trial that proves far shorter is made again."""
    trials: list[Trial] = field(default_factory=list)

    def trial(self) -> Trial:
        """Makes a run that is not counted."""
        count = self.count or sample_count(self.scenario, self.batch, 0)
        if self.command:
            return command_trial(self.command, self.scenario, self.batch, count)
        return own_trial(**self.options | {"scenario": self.scenario, "count": count})

    def count_for(self, trial: Trial, seconds: float, rate: float | None = None) -> int:
        wanted = seconds * (rate or trial.queries_per_second(self.scenario))
        return sample_count(self.scenario, trial.batch_size(self.batch), wanted)

    def speed(self) -> float:
        """Makes a run that is counted. Two batches understate a backend that overlaps many."""
        trial = self.trial()
        while self.seconds and (count := self.count_for(trial, self.seconds)) > 2 * self.count:
            self.count = count
            trial = self.trial()
        self.trials.append(trial)
        return trial.speed(self.scenario)


def rounds(sides: Sequence[Side]) -> Iterator[list[tuple[float, ...]]]:
    """Runs each side once a round, and yields all speeds so far. The order alternates."""
    speeds: list[tuple[float, ...]] = []
    while True:
        order = -1 if len(speeds) % 2 else 1  # so that a drift cancels
        speeds.append(tuple([side.speed() for side in sides[::order]][::order]))
        yield speeds


def cautions_for(trials: Iterable[Trial]) -> list[str]:
    return cautions_about([trial.result for trial in trials if trial.result])


def verified(
    given: RunSettings, tolerance: float | None = None, only_full_batch: bool = False
) -> VerifyResult:
    settings = with_tuned(given).for_engine(may_fall_back=True)
    settings.require_inputs()
    job = "rgat_bench.analysis.verifying:verify_engine"  # only the child process needs torch
    return call_isolated(job, settings, tolerance, only_full_batch)


def sample_count(scenario: str, batch: int, wanted: float) -> int:
    """Rounds `wanted`. Offline gets pairs of full batches, as a short one shares fewer nodes."""
    step = 2 * batch if scenario == "Offline" else MIN_QUERIES[scenario]
    return step * max(1, math.floor(wanted / step + 0.5))


def scratch_run(**options: Any) -> RunResult:
    """Makes a run that ignores the working directory's conf files and leaves no logs."""
    with scratch_folder() as folder:
        files = {"output": folder, "user_conf": os.devnull, "audit_conf": os.devnull}
        return make_run(RunSettings.of(options | files), is_trial=True)


@contextmanager
def quietly() -> Iterator[None]:
    """Logs only warnings."""
    level = log.level
    log.setLevel(max(log.getEffectiveLevel(), logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)


def own_trial(**options: Any) -> Trial:
    with quietly():
        result = scratch_run(**options)
    assert result.performance
    return Trial(result.performance, result)


def command_trial(command: str, scenario: str, batch: int, count: int) -> Trial:
    limits = {"min_query_count": count, "max_query_count": count, "min_duration": 0}
    limits["sample_concatenate_permutation"] = 0
    conf = Conf({("rgat", scenario, key): value for key, value in limits.items()})
    with scratch_folder() as folder:
        fields = {"batch": batch, "scenario": scenario, "count": count, "output": folder}
        fields["user_conf"] = conf.write(folder / "user.conf")
        try:
            words = [word.format(**fields) for word in shlex.split(command)]
            done = subprocess.run(words, capture_output=True, text=True, errors="replace")
        except (OSError, ValueError, LookupError) as error:
            raise InputError(f"cannot run the command: {error!r}") from error
        if not (logs := list(folder.rglob(DETAIL_LOG))) or done.returncode not in (0, 3):
            ending = "\n".join(done.stderr.splitlines()[-10:])
            raise RunError(
                f"the command exited with status {done.returncode} and wrote {len(logs)} LoadGen "
                f"logs in {{output}}\n{ending}"
            )
        detail = DetailLog.read(logs[0])
        result = own_result(logs[0].parent)
    if (detail["effective_scenario"], detail.mode) != (scenario, "performance"):
        raise InputError(f"the command must make a performance run of {scenario}")
    return Trial(detail.performance(), result)
