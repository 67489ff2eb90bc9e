"""Stands where a backend would, for batches of pairs and of sources that want recommendations."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.backends.base import Batch, NotHereError
from rgat_bench.backends.ranking.rankers import Ranker, Targets, offer_in_blocks, ranker_for
from rgat_bench.backends.ranking.selecting import Excluded, Heaps, put_in_order
from rgat_bench.engine.links.candidates import Candidates
from rgat_bench.engine.links.encoder import Encoder
from rgat_bench.engine.links.known import KnownLinks, nothing_excluded
from rgat_bench.engine.local_backend import LocalBackend
from rgat_bench.engine.resolve import Choices
from rgat_bench.engine.settling import settled
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.clock import LATEST
from rgat_bench.graph.links import RANKED, BestTargets
from rgat_bench.graph.versions import GraphStore, GraphVersion
from rgat_bench.host.precision import TRUE_FP32

_DECODED_PAIRS = 4096
_PAIRS_PER_OWN_CALL = 1 << 18
# A caller's thread ranks up to this many products, and fewer if it must be brief.
_PRODUCTS_HERE, _BRIEF_PRODUCTS = 50_000_000, 10_000_000


class _Ranking(NamedTuple):
    """Is made for the first recommendation. A module that is not split has only the links."""

    known: KnownLinks
    ranker: Ranker | None = None
    candidates: Candidates | None = None


class LinkBackend:
    takes_additions = False
    """It does take them, but only from one call at a time."""

    def __init__(
        self,
        choices: Choices,
        store: GraphStore,
        backend_for: Callable[[str], LocalBackend],
        is_forked: bool = False,
    ) -> None:
        """`backend_for` opens the encoder of a node type."""
        self._links = links = choices.links
        self._store = store
        self._threads = choices.config.threads
        self.encoders = {name: Encoder(backend_for(name)) for name in links.encoders}
        self._sources = self.encoders[links.relation.source]
        self._targets = self.encoders.get(links.relation.target, self._sources)
        self._stopwatch = self._sources.local.workload.stopwatch
        parts = [encoder.local for encoder in self.encoders.values()]
        self.concurrency = min(part.concurrency for part in parts)
        self.keeps_calls_apart = bool(links.decoder) and all(p.keeps_calls_apart for p in parts)
        # torch's matrix products need a lock for their precision, and a fork loses its threads.
        is_light = links.decoder and not (links.decoder.multiplies_matrices or is_forked)
        self.takes_any_thread = bool(is_light) and all(part.takes_any_thread for part in parts)
        self._ranking: _Ranking | None = None
        self._opening = Lock()
        if isinstance(wanted := choices.dataset.task.wanted, BestTargets):
            self.answer_batch(Batch(np.zeros(1, np.int64), wanted=wanted))  # before it is timed

    def answer_batch(self, batch: Batch) -> np.ndarray:
        with nullcontext() if self.takes_any_thread else TRUE_FP32:
            if isinstance(batch.wanted, BestTargets):
                return self._recommendations(batch, batch.wanted)
            batch = self._settled(batch)
            return self._scores(batch.ids, batch)

    def known_links_in(self, version: GraphVersion, changes: Additions) -> KnownLinks | None:
        """Does the slow part of `note_merge` while batches go on, if it will be needed."""
        if not (ranking := self._ranking):
            return None
        is_changed = self._links.relation in changes.changed_targets()
        return KnownLinks(version.graph, self._links.relation) if is_changed else ranking.known

    def note_merge(
        self, version: GraphVersion, changes: Additions, known: KnownLinks | None
    ) -> None:
        """No batch may be running."""
        for encoder in self.encoders.values():
            encoder.forget()
        ranking, self._ranking = self._ranking, None
        with suppress(InputError, MemoryError):  # the next recommendation then starts afresh
            if ranking and known:
                if ranking.candidates:
                    ranking.candidates.note_merge(version, changes)
                self._ranking = ranking._replace(known=known)

    def note_update(self, node_type: str, ids: np.ndarray) -> None:
        """No batch may be running."""
        for encoder in self.encoders.values():
            encoder.forget()
        if self._ranking and self._ranking.candidates:
            self._ranking.candidates.note_update(node_type, ids)

    def find_cause(self, ids: np.ndarray) -> str | None:
        ends = zip((self._sources, self._targets), ids.reshape(len(ids), -1).T, strict=False)
        return next(filter(None, (each.local.find_cause(own.copy()) for each, own in ends)), None)

    def _settled(self, batch: Batch) -> Batch:
        if self._store.is_plain:
            return batch
        source, _, target = self._links.relation
        return settled(batch, self._store.backlog, [source, target][: batch.ids.ndim])

    def _own_scores(self, pairs: np.ndarray, batch: Batch) -> np.ndarray:
        """Calls a module that is not split, once for each distinct time."""
        assert self._links.own_scores
        scores = np.empty((len(pairs), self._links.outputs), np.float32)
        for moment, places in _by_moment(batch.times):
            times = None if moment == LATEST else np.array([moment])
            run = replace(batch, ids=np.zeros(1, np.int64), calls=None, times=times, wanted=None)
            call = partial(self._sources.local.answer_batch, run)
            scores[places] = self._links.own_scores(pairs[places], call)
        return scores

    def _scores(self, pairs: np.ndarray, batch: Batch) -> np.ndarray:
        if not (decoder := self._links.decoder):
            return self._own_scores(pairs, batch)
        if self._sources is self._targets and self._sources.local.choices.keeps_every_edge:
            twice = batch.part(np.tile(np.arange(len(pairs)), 2))
            both = self._sources.rows(pairs.T.ravel(), twice)
            rows = np.split(both, 2)
        else:
            rows = [self._sources.rows(pairs[:, 0], batch), self._targets.rows(pairs[:, 1], batch)]
        with self._stopwatch("decode"):
            pieces = zip(
                *(torch.from_numpy(each).split(_DECODED_PAIRS) for each in rows), strict=True
            )
            return np.concatenate([decoder(*piece).numpy() for piece in pieces])

    def _recommendations(self, given: Batch, wanted: BestTargets) -> np.ndarray:
        """A call that adds targets has them under the numbers that it gave them."""
        target = self._links.relation.target
        batch = self._settled(given)
        counts = self._store.backlog.node_counts
        own = given.additions[0] if given.additions else None
        shift = counts[target] - own.first_counts[target] if own and target in own.parts else 0
        candidates = wanted.candidates
        if own and shift:
            named = np.arange(own.node_counts[target]) if candidates is None else candidates
            candidates = own.moved(named, target, counts)
        additions = batch.additions[0] if batch.additions else None
        is_allowed = np.full(
            (additions.node_counts if additions else counts)[target], candidates is None
        )
        if candidates is not None:
            is_allowed[candidates] = True
        if batch.times is None:
            best = self._best_targets(batch, wanted, is_allowed, LATEST)
        else:
            graph = additions.grown if additions else self._store.current.graph
            assert graph
            since = graph.node_times(target, np.arange(len(is_allowed)))
            best = np.empty((len(batch.ids), wanted.k), RANKED)
            for moment, places in _by_moment(batch.times):
                existing = is_allowed & (since <= moment)
                best[places] = self._best_targets(batch.part(places), wanted, existing, moment)
        if shift:
            best["target"] -= shift * (best["target"] >= counts[target])
        return best

    def _best_targets(
        self, batch: Batch, wanted: BestTargets, is_allowed: np.ndarray, moment: int
    ) -> np.ndarray:
        ranking = self._ranking or self._open_ranking(batch)
        sources = batch.ids
        additions = batch.additions[0] if batch.additions else None
        count = len(is_allowed)
        heaps = Heaps.empty(len(sources), wanted.k)
        known = ranking.known
        excluded = (
            nothing_excluded(len(sources))
            if wanted.include_known
            else known.of(sources, additions, moment)
        )
        if ranking.ranker and ranking.candidates:
            most = _BRIEF_PRODUCTS if batch.must_be_brief else _PRODUCTS_HERE
            if batch.is_on_callers_thread and len(sources) * count * ranking.ranker.cost > most:
                raise NotHereError
            tables = ranking.candidates.for_batch(is_allowed, batch, moment)
            rows = self._sources.rows(sources, batch)
            with self._stopwatch("rank"):
                for targets in tables:
                    ranking.ranker.offer(rows, targets, heaps, excluded)
        else:
            self._offer_own_scores(batch, is_allowed, heaps, excluded)
        put_in_order(heaps)
        best = np.empty(heaps.scores.shape, RANKED)
        best["target"], best["score"] = heaps
        return best

    def _offer_own_scores(
        self, batch: Batch, is_allowed: np.ndarray, heaps: Heaps, excluded: Excluded
    ) -> None:
        def scores_of(block: slice, targets: np.ndarray) -> np.ndarray:
            sources = batch.ids[block]
            pairs = np.stack([sources.repeat(len(targets)), np.tile(targets, len(sources))], 1)
            times = None if batch.times is None else batch.times[:1].repeat(len(pairs))
            return self._own_scores(pairs, replace(batch, times=times))

        targets = Targets(np.empty(0), is_allowed)
        offer_in_blocks(scores_of, _PAIRS_PER_OWN_CALL, targets, heaps, excluded)

    def _open_ranking(self, batch: Batch) -> _Ranking:
        if batch.is_on_callers_thread:
            raise NotHereError
        with self._opening, TRUE_FP32:
            if not self._ranking:
                version = self._store.current
                ranking = _Ranking(KnownLinks(version.graph, self._links.relation))
                if decoder := self._links.decoder:
                    ranker = ranker_for(decoder, self._threads)
                    ranking = _Ranking(
                        ranking.known, ranker, Candidates(self._targets, ranker, version)
                    )
                self._ranking = ranking
            return self._ranking


def _by_moment(times: np.ndarray | None) -> Iterator[tuple[int, np.ndarray | slice]]:
    if times is None:
        yield LATEST, slice(None)
        return
    order = times.argsort(kind="stable")
    moments, firsts = np.unique(times[order], return_index=True)
    yield from zip(moments.tolist(), np.split(order, firsts[1:]), strict=True)
