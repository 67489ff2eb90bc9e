"""The main job: one LoadGen run."""

import shlex
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rgat_bench.harness.output import publish
from rgat_bench.harness.result import RunResult
from rgat_bench.harness.settings import RunSettings
from rgat_bench.tools.isolation import Isolated
from rgat_bench.tools.tuned import with_tuned


def run(**options: Any) -> RunResult:
    """Runs the benchmark in a fresh process. The logs reach `output` only if the run finishes."""
    settings = with_tuned(RunSettings.of(options))
    settings.require_inputs()
    with TemporaryDirectory(prefix="rgat-bench-") as scratch:
        staging = Path(scratch) / "logs"
        staging.mkdir()
        measure = "rgat_bench.tools.measure:measure"
        result = Isolated(Path(scratch)).call(measure, settings, staging, shlex.join(sys.argv))
        publish(staging, settings.output)
    return result
