"""Makes one run in a process of its own, and publishes its logs.

`measure.py` holds the code that runs inside that process.
"""

import shlex
import sys

from rgat_bench.errors import InputError, RunError
from rgat_bench.files.folders import scratch_folder
from rgat_bench.host.isolation import call_in, refuse_nesting
from rgat_bench.records.progress import log
from rgat_bench.runtime.output import publish, rescue
from rgat_bench.runtime.result import RunResult
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.tuned import with_tuned


def make_run(given: RunSettings, is_trial: bool = False, may_fall_back: bool = False) -> RunResult:
    """The logs reach the output folder only if the run finishes. A trial skips the ceilings."""
    refuse_nesting()
    settings = with_tuned(given)
    settings.for_engine().require_inputs()
    with scratch_folder() as scratch:
        (staging := scratch / "logs").mkdir()
        finished = scratch / "finished"
        arguments = settings, staging, finished, shlex.join(sys.argv), is_trial, may_fall_back
        try:
            result = call_in(scratch, "rgat_bench.runtime.measure:measure", *arguments)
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
