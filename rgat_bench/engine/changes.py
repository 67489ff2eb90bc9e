"""Changes the graph between batches, and merges the changes into it in the background.

New nodes and edges first join the store's backlog, which every batch reads beside the graph. A
merge then makes a new graph and new backends, while the old ones go on serving.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from threading import Timer
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.engine.links.backend import LinkBackend
from rgat_bench.engine.local_backend import LocalBackend
from rgat_bench.engine.opened import Opened
from rgat_bench.engine.process import Process
from rgat_bench.engine.requests import Job
from rgat_bench.errors import InputError, explained
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.backlog import Backlog
from rgat_bench.graph.versions import GraphStore
from rgat_bench.host.memory import return_freed_memory
from rgat_bench.models.base import Model
from rgat_bench.records.progress import log

_LEAST_REST_SECONDS, _SECONDS_AFTER_A_FAILURE = 0.02, 10.0
_RESTS_PER_MERGE = 3  # so merging takes at most a quarter of a core
_MOST_RECENT_BYTES = 4 << 20  # each change copies these; beyond that, it waits for a merge

Checked = tuple[Additions, OwnIds]
"""Has a change that fits the latest graph, and the ids with those of its new nodes."""


class NewRows(NamedTuple):
    node_type: str
    ids: np.ndarray
    rows: np.ndarray


class Changes:
    def __init__(self, store: GraphStore, opened: Opened) -> None:
        self._store = store
        self._opened = opened
        self._rest = _LEAST_REST_SECONDS
        self._unfinished: Callable[[], None] | None = None

    @property
    def needs_passes(self) -> bool:
        return any(model.may_not_fit_changes for model in self._opened.models)

    def require_fit(self, change: Additions, pending: Additions | None = None) -> None:
        """`pending` will come before the change. If `needs_passes`, this must run alone."""
        self._store.require_fit(change)
        models = self._opened.models
        for model in models:
            model.require_additions(change)
            if model.may_not_fit_changes:
                self._require_pass(model, pending.then(change) if pending else change)
            elif change.rows or change.attributes:
                model.require_to_run(change.rows, change.attributes)
        if not change.removed:
            return
        for relation in self._store.backlog.emptied_by(pending.then(change) if pending else change):
            if any(model.notices_lack_of(relation) for model in models):
                raise InputError(
                    f"the model takes other steps where {relation} has no edges, so the last of "
                    "them cannot be removed; open it on a graph without them"
                )

    def add(self, process: Process, check: Callable[[OwnIds], Checked]) -> Additions:
        """The check runs alone, so no other change can take the new nodes' numbers."""
        made: list[Additions] = []

        def add_unless_a_timer_is_needed() -> None:
            if process.merge_timer:  # starting a thread is not safe from Ctrl-C
                made.append(self._add(process, check))

        if not process.is_forked:
            process.batches.run_job_if_idle(add_unless_a_timer_is_needed)
        change = (
            made[0] if made else process.batches.run_job(Job(partial(self._add, process, check)))
        )
        if (recent := self._store.backlog.recent) and recent.size > _MOST_RECENT_BYTES:
            process.background.run_job(Job(partial(self.merge, process)))
        return change

    def update(
        self, process: Process, new: NewRows, change: Checked | None, record: Callable[[], object]
    ) -> None:
        """Runs in the background. `record` comes after all that can fail, and may fail itself."""
        store = self._store
        self.finish()
        for model in self._opened.models:
            model.require_rows(new.node_type, new.rows)
            model.require_to_run({new.node_type: new.rows}, {})
        if new.ids.max(initial=0) >= store.current.node_counts[new.node_type]:
            self._merge(process)
        update = store.prepare(*new)
        record()

        def commit() -> None:
            if isinstance(process.links, LinkBackend):
                process.links.note_update(update.node_type, update.ids)
            self._commit(partial(store.commit, update))
            if change:
                self._add(process, lambda _: change)
            for backend in _local_backends(process).values():
                backend.follow_store()

        process.batches.run_job(Job(commit))

    def merge(self, process: Process) -> bool:
        """Runs in the background. If it fails, the backlog stays, and answers are still right."""
        self.finish()
        start = time.thread_time()
        try:
            if not self._merge(process):
                return True
        except Exception as error:
            if not process.batches.is_closed:
                log.warning("The changes could not be merged into the graph: %s", explained(error))
            self._rest = _SECONDS_AFTER_A_FAILURE
            return False
        return_freed_memory()
        self._rest = max(_LEAST_REST_SECONDS, _RESTS_PER_MERGE * (time.thread_time() - start))
        return True

    def finish(self) -> None:
        """A process that was forked in the middle of a commit calls this before it reads."""
        if commit := self._unfinished:
            self._opened.kept_outputs.clear()
            commit()
            self._unfinished = None

    def _require_pass(self, model: Model, change: Additions) -> None:
        earlier = self._store.backlog.changes
        grown = replace(self._store.current, additions=earlier.then(change) if earlier else change)
        rows = {name: grown.given_rows(name) for name in grown.node_counts}
        try:
            model.on_grown(grown).whole_graph_output(grown, rows)
        except InputError as error:
            raise InputError(f"the change was not made, since with it {error}") from None

    def _commit(self, repeatable: Callable[[], None]) -> None:
        self._unfinished = repeatable
        self.finish()

    def _add(self, process: Process, check: Callable[[OwnIds], Checked]) -> Additions:
        self.finish()
        change, own_ids = check(self._store.backlog.own_ids)
        self._store.backlog = self._store.with_change(change, own_ids.made_lasting())
        if not process.merge_timer:
            self._start_timer(process)
        return change

    def _merge_when_due(self, process: Process) -> None:
        self.merge(process)
        # What has come meanwhile needs a timer of its own.
        process.batches.run_job(Job(partial(self._restart_timer, process)))

    def _restart_timer(self, process: Process) -> None:
        process.merge_timer = None
        if not self._store.backlog.is_empty:
            self._start_timer(process)

    def _start_timer(self, process: Process) -> None:
        job = Job(partial(self._merge_when_due, process))
        process.merge_timer = timer = Timer(self._rest, process.background.submit, [job])
        timer.daemon = True
        timer.start()

    def _merge(self, process: Process) -> bool:
        """Says whether there was anything to merge."""
        store = self._store
        opened = self._opened
        if store.backlog.is_empty:
            return False
        changes = process.batches.run_job(Job(self._set_changes_aside))
        version = store.with_merged(changes)
        grown = replace(store.current, additions=changes)

        @cache
        def changed(model: Model) -> Model:
            return model.on_grown(grown).following(store)

        choices = {
            key: c.on_changed(version, changed(c.model)) for key, c in opened.choices.items()
        }
        encoders = {name: changed(model) for name, model in opened.encoders.items()}
        links = process.links if isinstance(process.links, LinkBackend) else None
        known = links.known_links_in(version, changes) if links else None
        with ExitStack() as closing:
            successors = {}
            for key, backend in _local_backends(process).items():
                successors[key] = backend.successor(choices[key], version)
                closing.callback(successors[key].backend.close)

            def publish(backlog: Backlog) -> None:
                opened.choices, opened.encoders = choices, encoders
                store.current, store.backlog = version, backlog

            def switch() -> None:
                closing.pop_all()
                self._commit(partial(publish, store.backlog.after_merging(version.graph)))
                for key, backend in _local_backends(process).items():
                    closing.callback(backend.give_way_to(successors[key]).close)
                if links:
                    links.note_merge(version, changes, known)

            process.batches.run_job(Job(switch))
        return True

    def _set_changes_aside(self) -> Additions | None:
        self._store.backlog = self._store.backlog.before_merging()
        return self._store.backlog.merging


def _local_backends(process: Process) -> dict[str, LocalBackend]:
    """An engine that has a store has no workers."""
    backends: Any = process.backends
    return backends
