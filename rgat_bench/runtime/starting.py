"""Starts a resolved run's backend, here or in workers, and connects it to LoadGen."""

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.harness.postprocess import PostProcessIGBH
from rgat_bench.harness.qsl import QSL
from rgat_bench.harness.runner import Runner
from rgat_bench.progress import log
from rgat_bench.runtime.resolve import ResolvedRun
from rgat_bench.runtime.started import LocalBackend, StartedBackend
from rgat_bench.runtime.workers.cluster import ray_pool
from rgat_bench.runtime.workers.local import local_pool


def start_backend(run: ResolvedRun, stopwatch: Stopwatch) -> StartedBackend:
    if not run.given.scale.has_workers:
        return LocalBackend(run, stopwatch)
    log.info("Starting the workers.")
    return (ray_pool if run.given.scale.ray_address else local_pool)(run, stopwatch)


def runner_for(run: ResolvedRun, backend: StartedBackend, stopwatch: Stopwatch) -> Runner:
    qsl = QSL(run.dataset.query_nodes)
    post_process = PostProcessIGBH(run.dataset, backend.find_cause)
    sizes = run.request.max_batchsize, backend.worker_count
    return Runner(backend, qsl, post_process, stopwatch, *sizes, run.given.scale.response_thread)
