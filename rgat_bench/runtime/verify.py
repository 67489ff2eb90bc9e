"""Verifies a run's backend in a process of its own."""

from contextlib import closing

from rgat_bench.runtime.isolation import call_isolated
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.tuned import with_tuned
from rgat_bench.runtime.verification.result import VerifyResult


def verified(
    given: RunSettings, tolerance: float | None = None, only_full_batch: bool = False
) -> VerifyResult:
    settings = with_tuned(given)
    settings.require_inputs()
    return call_isolated(f"{__name__}:_verify", settings, tolerance, only_full_batch)


def _verify(settings: RunSettings, tolerance: float | None, only_full_batch: bool) -> VerifyResult:
    # Only the child process needs torch.
    from rgat_bench.backends.stopwatch import Stopwatch
    from rgat_bench.runtime.resolve import resolve
    from rgat_bench.runtime.starting import start_backend

    with closing(start_backend(resolve(settings), Stopwatch())) as backend:
        return backend.verify(tolerance, only_full_batch)
