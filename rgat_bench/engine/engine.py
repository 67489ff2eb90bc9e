"""Answers requests for every node type of one model. LoadGen, `Predictor` and `serve` call this."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rgat_bench.backends.base import Batch
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.batches import rows_of
from rgat_bench.engine.links.backend import LinkBackend
from rgat_bench.engine.loading import load_store
from rgat_bench.engine.local_backend import Description, LocalBackend
from rgat_bench.engine.requests import Here, Job, Request, Stream
from rgat_bench.engine.resolve import Choices, resolve
from rgat_bench.engine.scheduler import Scheduler, closed_error, may_share_a_batch
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.engine.starting import Started, start_backend
from rgat_bench.engine.workers.pool import WorkerPool
from rgat_bench.errors import InputError
from rgat_bench.graph.links import RANKED, BestTargets
from rgat_bench.graph.versions import FeatureUpdate, GraphStore
from rgat_bench.host.devices import is_gpu
from rgat_bench.host.forks import this_process
from rgat_bench.models.base import Model
from rgat_bench.options.settings import EVERY_EDGE

_LONG_BATCH_VALUES = 1 << 25  # the encoder's rows for one batch of links may have this many


@dataclass
class _Process:
    """Holds all that has threads or locks. None of it survives a fork, so each process has one."""

    batches: Scheduler = field(default_factory=partial(Scheduler, "engine"))
    background: Scheduler = field(default_factory=partial(Scheduler, "engine's background"))
    """Runs what is long, one job at a time: passes, updates, opening a backend, and closing."""
    backends: dict[str, Started] = field(default_factory=dict)
    links: LinkBackend | WorkerPool | None = None
    is_forked: bool = False


class Engine:
    """Any thread may submit requests. All of a request's rows come from one version of the graph.

    For most backends a thread's first batch is slow, since it starts a team of OpenMP threads and
    takes a cuBLAS handle. So the same threads run every batch. An engine that owns its process
    serves only streams, and counts the thread that waits for those as one of its own.
    """

    def __init__(self, choices: Choices, is_checked: bool = True) -> None:
        """Loads the graph, unless workers hold it, and starts the backend for the task's type."""
        self.stopwatch = Stopwatch()
        self._store = None if choices.has_workers else load_store(choices)
        self._is_checked = is_checked
        self.choices, backend = start_backend(choices, self.stopwatch, self._store, is_checked)
        self.node_type = self.choices.model.schema.seed_type
        self.max_batchsize = self.choices.config.max_batchsize
        self.workers = backend.worker_count
        """This many batches are computed in parallel, each at full speed."""
        self.is_closed = False
        self._choices = {self.node_type: self.choices}
        self._kept_outputs: dict[str, np.ndarray] = {}
        """Has every node's outputs on the current version, for a type that keeps them."""
        process = _Process(backends={self.node_type: backend})
        self._processes = {this_process(): process}
        try:
            task_backend = self._opened_links(process) if choices.dataset.task.wanted else backend
        except BaseException:
            _stop(process)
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
    def store(self) -> GraphStore:
        if not self._store:
            raise InputError("the workers hold the graph, so it cannot be changed")
        return self._store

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

    def update(self, node_type: str, ids: np.ndarray, rows: np.ndarray) -> None:
        """Replaces some nodes' rows. It waits for the requests that have begun on the old ones."""
        process = self._process_to_wait_for()

        def prepare_and_commit() -> None:
            self.store.finish_commit()
            opened = (choices.model for choices in self._choices.values())
            for model in (*opened, *self.choices.inputs.encoders):
                model.require_rows(node_type, rows)
            update = self.store.prepare(node_type, ids, rows)
            process.batches.run_job(Job(partial(self._commit, process, update)))

        process.background.run_job(Job(prepare_and_commit))

    def backend_for(self, node_type: str | None = None) -> Started:
        """Another type than the task's is opened on first use, and so is any after a fork."""
        node_type = node_type or self.node_type
        if backend := self._process().backends.get(node_type):
            return backend
        process = self._process_to_wait_for()
        return process.background.run_job(Job(partial(self._opened, process, node_type)))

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
        if backend.choices.keeps_output:
            request.answer(0, self._kept_output(backend, node_type)[request.ids])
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
        choices = self._choices.get(node_type) or self.backend_for(node_type).choices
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
            _stop(process)
            return
        process.background.submit(job := Job(partial(_finish_and_stop, process)))
        if waits and not process.batches.is_running_here():
            process.background.wait(job)
            process.background.join()
            if job.has_begun:  # or else an earlier call has closed the engine
                job.result()

    def _process_to_wait_for(self) -> _Process:
        process = self._process()
        if process.batches.is_running_here():
            raise InputError("a signal handler cannot wait for the call that it has interrupted")
        return process

    def _process(self) -> _Process:
        if process := self._processes.get(this_process()):
            return process
        if self.is_closed:
            raise closed_error()
        if is_gpu(self.choices.device):
            raise InputError("CUDA does not survive a fork; open the Predictor in this process")
        new = _Process(is_forked=True)
        new.batches.start_threads(1)
        new.background.start_threads(1)
        # It is shared only once it is whole. Of two threads that come together, the first wins.
        if (process := self._processes.setdefault(this_process(), new)) is not new:
            _stop(new)
        return process

    def _accept(self, process: _Process, request: Request) -> bool:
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
            if (kept := self._kept_outputs.get(node_type)) is not None:
                request.answer(0, kept[request.ids])
                return False
        elif backend and 0 < count <= request.batch_size:
            request.backend = backend
            return True
        start = partial(self._start_links if request.wanted else self._start, process, request)
        process.background.submit(Job(start, on_error=request.end))
        return False

    def _may_run_here(self, process: _Process, requests: Sequence[Request]) -> bool:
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
            self._kept_outputs[self.node_type] = model.first_output.float().numpy()
        else:
            self.answer(Request(np.zeros(1, np.int64)))

    # The rest runs in jobs.

    def _start(self, process: _Process, request: Request) -> None:
        """Comes between updates, so a new long request cannot keep one waiting for ever."""
        if request.has_ended:
            return
        request.backend = backend = self._opened(process, request.node_type or self.node_type)
        choices = backend.choices
        if not len(request.ids):
            request.answer(0, np.empty((0, choices.model.shape.classes), np.float32))
            return
        is_long = len(request.ids) > request.batch_size or choices.keeps_output
        if is_long and not request.additions and self.answer_in_one_pass(request):
            return
        if is_long and request.additions and set(choices.inputs.fanouts) == {EVERY_EDGE}:
            request.batch_size = len(request.ids)  # batches would compute the same neighbours again
        process.batches.submit(request)

    def _start_links(self, process: _Process, request: Request) -> None:
        if request.has_ended:
            return
        request.backend = self._opened_links(process)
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
        if self.choices.keeps_every_edge:  # a long batch computes each node once
            most = _LONG_BATCH_VALUES // (sum(links.decoder.widths) if links.decoder else 1)
            request.batch_size = max(self.max_batchsize, min(most, math.ceil(count / self.workers)))
        process.batches.submit(request)

    def _opened_links(self, process: _Process) -> LinkBackend | WorkerPool:
        if not process.links:
            if isinstance(first := process.backends.get(self.node_type), WorkerPool):
                process.links = first
            else:
                encoder = partial(self._opened_encoder, process)
                process.links = LinkBackend(self.choices, self.store, encoder, process.is_forked)
                if first:
                    first.links = process.links
        return process.links

    def _opened_encoder(self, process: _Process, node_type: str) -> Any:
        """An encoder that is not the model of `predict` has a key that no type could have."""
        key = node_type if self.choices.inputs.is_its_own_encoder else f"{node_type}\0"
        model = self.choices.links.encoders[node_type]
        return self._opened(process, key, model)

    def _kept_output(self, backend: Started, node_type: str) -> np.ndarray:
        if node_type not in self._kept_outputs:
            ids = np.arange(backend.choices.node_count)
            self._kept_outputs[node_type] = rows_of(
                backend.answer_batch(Batch(ids, is_pass=True)), ids
            )
        return self._kept_outputs[node_type]

    def _opened(self, process: _Process, key: str, model: Model | None = None) -> Started:
        """By default the key is a node type, and the model is that type's."""
        if key in process.backends:
            return process.backends[key]
        if not self._store:
            raise InputError(f"workers answer only for {self.node_type}; leave out --workers")
        self.store.finish_commit()
        is_new = key not in self._choices
        choices = self._choices.get(key) or self.choices.for_type(key, self.store.current, model)
        is_checked = is_new and self._is_checked
        choices, backend = start_backend(choices, self.stopwatch, self.store, is_checked)
        if not self.choices.owns_process:
            process.batches.start_threads(backend.concurrency)
        self._choices[key] = choices
        process.backends[key] = backend
        return backend

    def _commit(self, process: _Process, update: FeatureUpdate) -> None:
        self._kept_outputs.clear()
        if isinstance(process.links, LinkBackend):
            process.links.note_update(update.node_type, update.ids)
        self.store.commit(update)
        for backend in process.backends.values():
            assert isinstance(backend, LocalBackend)
            backend.follow_store()


def _finish_and_stop(process: _Process) -> None:
    process.batches.run_job(Job(process.batches.close))
    process.batches.join()
    _stop(process)


def _stop(process: _Process) -> None:
    process.batches.close()
    try:
        while process.backends:
            process.backends.popitem()[1].close()
    finally:
        process.background.close()  # comes last, since it lets any later `close` return
