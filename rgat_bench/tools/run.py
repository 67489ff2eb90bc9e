"""The main job: one LoadGen run."""

import shlex
import sys
from typing import Any

from rgat_bench.errors import InputError, RunError
from rgat_bench.files.scratch import scratch_folder
from rgat_bench.harness.result import RunResult
from rgat_bench.harness.settings import RunSettings
from rgat_bench.progress import log
from rgat_bench.runtime.isolation import Isolated
from rgat_bench.runtime.output import publish, rescue
from rgat_bench.runtime.tuned import with_tuned


def run(**options: Any) -> RunResult:
    """Runs the benchmark in a fresh process. The logs reach `output` only if the run finishes."""
    settings = with_tuned(RunSettings.of(options))
    settings.require_inputs()
    with scratch_folder() as scratch:
        (staging := scratch / "logs").mkdir()
        measure, finished = "rgat_bench.runtime.measure:measure", scratch / "finished"
        try:
            result = Isolated(scratch).call(
                measure, settings, staging, finished, shlex.join(sys.argv)
            )
        except (InputError, RunError) as error:
            if finished.exists():
                raise RunError(f"{error}. {rescue(staging)}") from error
            raise
        except KeyboardInterrupt:
            if finished.exists():
                log.warning("%s.", rescue(staging))
            raise
        publish(staging, settings.output)
    return result
