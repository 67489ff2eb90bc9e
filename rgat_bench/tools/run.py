"""The main job: one LoadGen run."""

import shlex
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rgat_bench.harness.output import publish
from rgat_bench.harness.result import RunResult
from rgat_bench.harness.settings import RunSettings
from rgat_bench.tools.isolation import call_isolated
from rgat_bench.tools.tuned import with_tuned


def run(**options: Any) -> RunResult:
    """Runs the benchmark in a fresh process. The logs reach `output` only if the run finishes."""
    settings = RunSettings.of(with_tuned(RunSettings.of(options)))
    with TemporaryDirectory(prefix="rgat-bench-") as scratch:
        staging = Path(scratch) / "logs"
        staging.mkdir()
        result = call_isolated(
            "rgat_bench.tools.measure:measure",
            settings,
            staging,
            shlex.join(sys.argv),
            scratch=Path(scratch),
        )
        publish(staging, settings.output)
    return result
