"""Answers requests for every node type of one model. LoadGen, `Predictor` and `serve` call this."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rgat_bench.backends.base import Batch
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.engine.batches import rows_of
from rgat_bench.engine.changes import Changes, Checked, NewRows
from rgat_bench.engine.loading import load_store
from rgat_bench.engine.local_backend import Description
from rgat_bench.engine.opened import Opened
from rgat_bench.engine.process import Process
from rgat_bench.engine.requests import Here, Job, Request, Stream
from rgat_bench.engine.resolve import Choices, resolve
from rgat_bench.engine.scheduler import closed_error, may_share_a_batch
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.engine.starting import Started, start_backend
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.backlog import Backlog
from rgat_bench.graph.links import RANKED, BestTargets
from rgat_bench.host.devices import is_gpu
from rgat_bench.host.forks import this_process
from rgat_bench.models.base import Model
from rgat_bench.options.settings import EVERY_EDGE

_LONG_BATCH_VALUES = 1 << 25  # the encoder's rows for one batch of links may have this many


class Engine:
    """Any thread may submit requests. All of a request's rows come from one version of the graph.

    For most backends a thread's first batch is slow, since it starts a team of OpenMP threads and
    takes a cuBLAS handle. So the same threads run every batch. An engine that owns its process
    serves only streams, and counts the thread that waits for those as one of its own.
    """

    has_thread_for_each_batch = True

    def __init__(
        self, choices: Choices, is_checked: bool = True, own_ids: OwnIds | None = None
    ) -> None:
        """Loads the graph, unless workers hold it, and starts the backend for the task's type."""
        self.stopwatch = Stopwatch()
        self._store = None if choices.has_workers else load_store(choices)
        self._first_ids = own_ids
        if self._store:
            self._store.backlog = Backlog(self._store.current.graph, own_ids)
        self.choices, backend = start_backend(choices, self.stopwatch, self._store, is_checked)
        self.node_type = self.choices.model.schema.seed_type
        self.max_batchsize = self.choices.config.max_batchsize
        self.workers = backend.worker_count
        """This many batches are computed in parallel, each at full speed."""
        self.is_closed = False
        self._opened = Opened(self.choices, self._store, self.stopwatch, is_checked)
        self._changes = Changes(self._store, self._opened) if self._store else None
        process = Process(backends={self.node_type: backend})
        self._processes = {this_process(): process}
        try:
            task_backend = self._opened.links(process) if choices.dataset.task.wanted else backend
        except BaseException:
            process.stop()
            raise
        self.concurrency = task_backend.concurrency
        if choices.owns_process:
            process.batches.start_threads(self.concurrency - 1)
            return
        process.batches.start_threads(self.concurrency)
        process.background.start_threads(1)
        if backend.choices.keeps_output:
            self._keep_first_output()

    @classmethod
    def open(cls, settings: EngineSettings, owns_process: bool = False) -> "Engine":
        return cls(resolve(settings, owns_process))

    @property
    def own_ids(self) -> OwnIds:
        """Are those that the engine was given, with every node that has been added since."""
        return self._store.backlog.own_ids if self._store else self._first_ids  # type: ignore[return-value]

    @property
    def changes(self) -> Changes:
        if not self._changes:
            raise InputError("the workers hold the graph, so it cannot be changed")
        return self._changes

    def submit(self, requests: Sequence[Request], here: Here = "never") -> None:
        """Starts on the requests. Each ends with its answers or its error, perhaps before this."""
        process = self._process()
        ready = []
        for request in requests:
            if self._accept(process, request):
                ready.append(request)  # a comprehension is slower for one
        is_answered = (
            here != "never"
            and self._may_run_here(process, ready)
            and process.batches.run_if_idle(ready, here)
        )
        if not is_answered:
            for request in ready:
                process.batches.submit(request)

    def answer(self, request: Request) -> np.ndarray:
        """Submits the request, and waits for its rows."""
        try:
            self.submit([request], "if idle")
            if not request.has_ended:
                self._process_to_wait_for().batches.wait(request)
        except BaseException:
            request.cancel()
            raise
        return request.result()

    def wait(self, stream: Stream) -> None:
        """Returns once the stream has ended, or raises its error."""
        self._process().batches.serve_stream(stream, lends_thread=self.choices.owns_process)

    def add(self, check: Callable[[OwnIds], Checked]) -> Additions:
        """Makes a lasting change. It waits for the requests that have begun without it."""
        return self.changes.add(self._process_to_wait_for(), check)

    def update(
        self, new: NewRows, change: Checked | None = None, record: Callable[[], object] = tuple
    ) -> None:
        """Replaces some nodes' rows, together with any change. It waits as `add` does."""
        process = self._process_to_wait_for()
        process.background.run_job(Job(partial(self.changes.update, process, new, change, record)))

    def require_fit(self, change: Additions, pending: Additions | None = None) -> None:
        """Is for a caller that alone makes changes, and checks each some time before."""
        check = partial(self.changes.require_fit, change, pending)
        if self.changes.needs_passes:
            self._process_to_wait_for().batches.run_job(Job(check))
        else:
            check()

    def merge_now(self) -> None:
        process = self._process_to_wait_for()
        process.background.run_job(Job(partial(self.changes.merge, process)))

    def backend_for(self, node_type: str | None = None) -> Started:
        """Another type than the task's is opened on first use, and so is any after a fork."""
        node_type = node_type or self.node_type
        if backend := self._process().backends.get(node_type):
            return backend
        process = self._process_to_wait_for()
        return process.background.run_job(Job(partial(self._open, process, node_type)))

    def answer_in_one_pass(
        self, request: Request, report: Callable[[float], None] = lambda share: None
    ) -> bool:
        """Computes many nodes at once on this thread, if that is less work and fits in memory.

        No update may run meanwhile. It reports the share that is done, and says if it has answered.
        """

        def after_step(share: float) -> None:
            if request.has_ended:
                raise InterruptedError
            report(share)

        backend = self.backend_for(request.node_type)
        node_type = request.node_type or self.node_type
        if not self._sees_everything(request):
            return False
        if backend.choices.keeps_output:
            request.answer(0, self._opened.kept_output(backend, node_type)[request.ids])
            return True
        if not (request.may_take_a_pass and backend.prefers_one_pass(request.ids)):
            return False
        try:
            output = backend.answer_batch(Batch(request.ids, is_pass=True, after_step=after_step))
        except MemoryError:
            return False
        request.answer(0, rows_of(output, request.ids))
        return True

    def model_for(self, node_type: str) -> Model:
        choices = self._opened.choices.get(node_type) or self.backend_for(node_type).choices
        return choices.inputs.model

    def find_cause(self, ids: np.ndarray) -> str | None:
        """Says why these nodes' outputs are not finite, if it can tell."""
        return (self._process().links or self.backend_for()).find_cause(ids)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls `function(local_backend, *arguments)` here, or else in the first worker."""
        return self.backend_for().call(function, *arguments)

    def describe(self) -> Description:
        return self.backend_for().describe()

    def close(self, waits: bool = True) -> None:
        """Lets what was submitted finish, unless it owns the process, which is about to end."""
        self.is_closed = True
        if not (process := self._processes.get(this_process())):
            return
        if self.choices.owns_process:
            process.stop()
            return
        process.background.submit(job := Job(process.finish_and_stop))
        if waits and not process.batches.is_running_here():
            process.background.wait(job)
            process.background.join()
            if job.has_begun:  # or else an earlier call has closed the engine
                job.result()

    def _process_to_wait_for(self) -> Process:
        process = self._process()
        if process.batches.is_running_here():
            raise InputError("a signal handler cannot wait for the call that it has interrupted")
        return process

    def _process(self) -> Process:
        if process := self._processes.get(this_process()):
            return process
        if self.is_closed:
            raise closed_error()
        if is_gpu(self.choices.device):
            raise InputError("CUDA does not survive a fork; open the Predictor in this process")
        new = Process(is_forked=True)
        new.batches.start_threads(1)
        new.background.start_threads(1)
        # It is shared only once it is whole. Of two threads that come together, the first wins.
        if (process := self._processes.setdefault(this_process(), new)) is not new:
            new.stop()
        return process

    def _accept(self, process: Process, request: Request) -> bool:
        """Says whether the request is ready for the scheduler. Otherwise it is seen to here."""
        node_type = request.node_type or self.node_type
        backend: Any = process.links if request.wanted else process.backends.get(node_type)
        count = len(request.ids)
        if request.stream:
            request.backend = backend or self.backend_for(node_type)
            request.batch_size = request.batch_size or self._even_batch_size(count)
            return count > 0
        request.batch_size = self.max_batchsize
        if self.is_closed:
            request.end(closed_error())
            return False
        if backend and not (request.wanted or request.additions) and backend.choices.keeps_output:
            # A merge drops the kept outputs before it empties the backlog, so this order is safe.
            is_current = not self._store or self._store.backlog.is_empty
            kept = self._opened.kept_outputs.get(node_type)
            if is_current and kept is not None and self._sees_everything(request):
                request.answer(0, kept[request.ids])
                return False
        elif backend and count and (count <= request.batch_size or _is_sampled(request, backend)):
            request.backend = backend
            return True
        start = partial(self._start_links if request.wanted else self._start, process, request)
        process.background.submit(Job(start, on_error=request.end))
        return False

    def _sees_everything(self, request: Request) -> bool:
        """Otherwise its ids are seen at their times, and no pass or kept row serves them."""
        if not (clock := self.choices.dataset.clock):
            return True
        types = (
            self.choices.links.relation if request.wanted else [request.node_type or self.node_type]
        )
        return request.times is None and clock.owners.isdisjoint(types)

    def _may_run_here(self, process: Process, requests: Sequence[Request]) -> bool:
        count = 0
        for request in requests:
            backend = request.backend
            # New rows may need torch, whose threads the one that forked has lost.
            needs_torch = request.additions and (process.is_forked or not backend.takes_additions)
            if needs_torch or not backend.takes_any_thread:
                return False
            is_alike = backend is requests[0].backend and request.wanted == requests[0].wanted
            if count and not (is_alike and may_share_a_batch(request)):
                return False
            count += len(request.ids)
        return 0 < count <= self.max_batchsize

    def _even_batch_size(self, count: int) -> int:
        """Splits ids into equal batches, the same number per worker, so all finish together."""
        if self.workers == 1 or count <= 1:
            return self.max_batchsize
        rounds = math.ceil(count / (self.workers * self.max_batchsize))
        return math.ceil(count / (self.workers * rounds))

    def _keep_first_output(self) -> None:
        """Importing has made a pass already, which is the answer unless a format is narrower."""
        model: Any = self.choices.model
        if self.choices.config.dtype == self.choices.dataset.feature_dtype == "fp32":
            self._opened.kept_outputs[self.node_type] = model.first_output.float().numpy()
        else:
            self.answer(Request(np.zeros(1, np.int64)))

    # The rest runs in jobs.

    def _start(self, process: Process, request: Request) -> None:
        """A request that may need a pass first has the backlog merged, which is far less work."""
        if request.has_ended:
            return
        request.backend = backend = self._open(process, request.node_type or self.node_type)
        choices = backend.choices
        if not len(request.ids):
            request.answer(0, np.empty((0, choices.model.shape.classes), np.float32))
            return
        is_long = len(request.ids) > request.batch_size or choices.keeps_output
        sees_everything = self._sees_everything(request)
        is_merged = is_long and (not self._changes or self._changes.merge(process))
        if is_merged and not request.additions and self.answer_in_one_pass(request):
            return
        keeps_every_edge = set(choices.inputs.fanouts) == {EVERY_EDGE}
        if is_long and keeps_every_edge and (request.additions or not sees_everything):
            # Smaller batches would compute the same neighbours again.
            request.batch_size = math.ceil(len(request.ids) / self.workers)
        process.batches.submit(request)

    def _start_links(self, process: Process, request: Request) -> None:
        if request.has_ended:
            return
        if self._changes:
            self._changes.merge(process)
        request.backend = self._opened.links(process)
        links = self.choices.links
        wanted = request.wanted
        if not (count := len(request.ids)):
            row = (
                (RANKED, wanted.k)
                if isinstance(wanted, BestTargets)
                else (np.float32, links.outputs)
            )
            request.answer(0, np.empty(0, row))
            return
        if isinstance(wanted, BestTargets) and not self._sees_everything(request):
            request.batch_size = math.ceil(count / self.workers)  # each batch makes its own passes
        elif self.choices.keeps_every_edge:  # a long batch computes each node once
            most = _LONG_BATCH_VALUES // (sum(links.decoder.widths) if links.decoder else 1)
            request.batch_size = max(self.max_batchsize, min(most, math.ceil(count / self.workers)))
        process.batches.submit(request)

    def _open(self, process: Process, node_type: str) -> Started:
        if self._changes and node_type not in process.backends:
            self._changes.merge(process)
        return self._opened.backend(process, node_type)


def _is_sampled(request: Request, backend: Any) -> bool:
    """Such a request takes the same batches however long it is."""
    return not (request.wanted or backend.choices.keeps_every_edge)
