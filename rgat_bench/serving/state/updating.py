"""Takes updates in groups, each of which is synced to the journal before any request sees it."""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.endpoints.protocol import InferRequest
from rgat_bench.errors import InputError, explained, quoted
from rgat_bench.graph.additions import Additions
from rgat_bench.records.progress import log
from rgat_bench.serving.questions import Update
from rgat_bench.serving.served import Served
from rgat_bench.serving.state.entries import Entries
from rgat_bench.serving.state.identity import graph_digest, update_digest
from rgat_bench.serving.state.journal import Journal, LostStateError

_MAX_ID_LENGTH = 256
Outcome = str | Exception
"""Is the JSON that acknowledges an update, or else why it has changed nothing."""


class _Staged(NamedTuple):
    number: int
    request: str | None
    digest: bytes
    update: Update
    own_ids: OwnIds
    """Has the ids of this update's new nodes, and of all before it."""
    changes: Additions | None
    """Does what this update and those before it in the group do."""
    answer: str


class Updater:
    """All of its work is done on one thread, so that updates have one order."""

    def __init__(self, folder: Path) -> None:
        self._journal = Journal(folder)
        self._thread = ThreadPoolExecutor(1, "updates")
        self.last_change = self._journal.last_change
        self.lost: LostStateError | None = None
        """Once this is set, the graph lags the journal, so no further update is taken."""

    def follow(self, served: Served, first_change: int | None, switch: Callable[[], None]) -> None:
        """Applies the journal to a new engine, and calls `switch` before any further update."""
        graph = graph_digest(served.engine.choices.dataset, served.engine.own_ids)
        self._thread.submit(self._follow, served, graph, first_change, switch).result()

    def submit(self, requests: list[InferRequest]) -> Future[list[Outcome]]:
        return self._thread.submit(self._outcomes, requests)

    def close(self) -> None:
        self._thread.shutdown()
        self._journal.close()

    def _follow(
        self, served: Served, graph: str, first_change: int | None, switch: Callable[[], None]
    ) -> None:
        engine = served.engine
        entries = Entries(self._journal.sql, served.questions.shape, engine.choices.dataset.graph)
        with self._journal.transaction():
            is_new_graph = self._journal.bind(graph, first_change)
            try:
                checked, replaced = entries.read(engine.own_ids, is_new_graph)
                if (change := checked[0]).parts or change.removed:
                    engine.require_fit(change)
                    engine.add(lambda _: checked)
                    engine.merge_now()
                for new_rows in replaced:
                    engine.update(new_rows)
            except InputError as error:
                raise InputError(f"{self._journal.file} cannot be applied: {error}") from None
        self._served, self._entries = served, entries
        log.info("The graph has every change up to number %d.", self.last_change)
        switch()

    def _outcomes(self, requests: list[InferRequest]) -> list[Outcome]:
        """An update that replaces rows is a group of its own, since it has more to prepare."""
        outcomes: list[Outcome] = []
        while len(outcomes) < len(requests):
            outcomes += self._next_group(requests[len(outcomes) :])
        return outcomes

    def _next_group(self, requests: list[InferRequest]) -> list[Outcome]:
        if self.lost:
            return [self.lost] * len(requests)
        staged: list[_Staged] = []
        found: list[Outcome | _Staged] = []
        for request in requests:
            try:
                each = self._staged(request, staged)
            except Exception as error:
                found.append(error)
                continue
            if isinstance(each, _Staged) and each.number > self.last_change + len(staged):
                if staged and (each.update.new_rows or staged[0].update.new_rows):
                    break
                staged.append(each)
            found.append(each)
        try:
            self._commit(staged)
        except Exception as error:
            return [error if isinstance(each, _Staged) else each for each in found]
        return [each.answer if isinstance(each, _Staged) else each for each in found]

    def _staged(self, request: InferRequest, earlier: list[_Staged]) -> _Staged | str:
        """An update whose id has come before gets that one's answer."""
        digest = update_digest(request) if request.id else b""
        if request.id:
            if len(request.id) > _MAX_ID_LENGTH:
                raise InputError(f"an update's id may have at most {_MAX_ID_LENGTH} characters")
            same = next((each for each in earlier if each.request == request.id), None)
            if known := (same.digest, same) if same else self._journal.answer_to(request.id):
                if known[0] != digest:
                    raise InputError(f"another update has had the id {quoted(request.id)}")
                return known[1]
        engine = self._served.engine
        own_ids = earlier[-1].own_ids if earlier else engine.own_ids
        update = self._served.questions.read_update(request, own_ids)
        answer: dict[str, Any] = {"change": (number := self.last_change + len(earlier) + 1)}
        changes = earlier[-1].changes if earlier else None
        if update.change:
            change, own_ids = update.change
            engine.require_fit(change, changes)
            changes = changes.then(change) if changes else change
            if change.rows:
                answer["first_new_nodes"] = {
                    name: change.first_counts[name] for name in change.rows
                }
        return _Staged(number, request.id, digest, update, own_ids, changes, json.dumps(answer))

    def _commit(self, staged: list[_Staged]) -> None:
        if not staged:
            return
        engine = self._served.engine
        last = staged[-1]
        checked = (last.changes, last.own_ids) if last.changes else None
        try:
            if new_rows := staged[0].update.new_rows:
                engine.update(new_rows, checked, partial(self._record, staged))
            elif checked:
                self._record(staged)
                engine.add(lambda _: checked)
        except Exception as error:
            if self.last_change < staged[-1].number:
                raise
            self.lost = LostStateError(f"a stored change could not be applied: {explained(error)}")
            raise self.lost from error

    def _record(self, staged: list[_Staged]) -> None:
        with self._journal.transaction():
            for each in staged:
                self._entries.write(each.number, each.update, each.own_ids)
                if each.request:
                    self._journal.remember(each.number, each.request, each.digest, each.answer)
            self._journal.advance_to(staged[-1].number)
        self.last_change = staged[-1].number
