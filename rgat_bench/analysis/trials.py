"""Makes short timed runs, of our backends or of another harness, to compare or tune."""

import logging
import math
import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rgat_bench.errors import InputError, RunError
from rgat_bench.files.scratch import scratch_folder
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.logs import DETAIL_LOG, DetailLog
from rgat_bench.harness.result import Performance
from rgat_bench.harness.rules import MIN_QUERIES
from rgat_bench.progress import log
from rgat_bench.runtime.result import RunResult, own_result
from rgat_bench.runtime.run import make_run
from rgat_bench.runtime.settings import RunSettings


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
        is_offline, performance = scenario == "Offline", self.performance
        return performance.samples_per_second if is_offline else 1 / performance.latencies["mean"]

    def batch_size(self, default: int) -> int:
        """Returns the samples in one batch of every worker."""
        if not self.result:
            return default
        return self.result.args["max_batchsize"] * int(self.result.backend.get("workers", 1))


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
        fields = {"batch": batch, "scenario": scenario, "output": folder}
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
        detail, result = DetailLog.read(logs[0]), own_result(logs[0].parent)
    if (detail["effective_scenario"], detail.mode) != (scenario, "performance"):
        raise InputError(f"the command must make a performance run of {scenario}")
    return Trial(detail.performance(), result)
