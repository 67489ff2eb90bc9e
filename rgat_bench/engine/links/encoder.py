"""Gives the encoder's rows for any number of nodes of one type, as part of one batch."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rgat_bench.backends.base import Batch
from rgat_bench.engine.batches import rows_of
from rgat_bench.engine.local_backend import LocalBackend
from rgat_bench.errors import RunError


class Encoder:
    def __init__(self, local: LocalBackend) -> None:
        self.local = local
        self._every_row: np.ndarray | None = None
        """Is kept for a module that runs on the whole graph, until the features change."""

    def forget(self) -> None:
        self._every_row = None

    def rows(self, ids: np.ndarray, batch: Batch) -> np.ndarray:
        """The batch says whose thread this is, which calls were merged, and what they add.

        It must be settled already.
        """
        choices = self.local.choices
        size = choices.config.max_batchsize
        batch = replace(batch, ids=np.ascontiguousarray(ids), wanted=None)
        if batch.times is not None:  # the backend cuts a long batch by its times
            return self._answer(batch)
        if choices.keeps_output and not (batch.is_measured or batch.additions):
            if self._every_row is None:
                self._every_row = self._answer(Batch(np.arange(choices.node_count), is_pass=True))
            return self._every_row[ids]
        if len(ids) <= size or choices.keeps_output:
            return self._answer(batch)
        batch.calls = None  # merged calls are this long only where every edge is kept
        if choices.keeps_every_edge and not (batch.is_measured or batch.is_on_callers_thread):
            if batch.additions:  # smaller batches would compute the same neighbours again
                return self._answer(batch)
            if self.local.prefers_one_pass(batch.ids):
                with suppress(MemoryError):
                    return self._answer(Batch(batch.ids, is_pass=True))
        pieces = np.split(batch.ids, range(size, len(ids), size))
        return np.concatenate([self._answer(replace(batch, ids=piece)) for piece in pieces])

    def _answer(self, batch: Batch) -> np.ndarray:
        rows = rows_of(self.local.answer_batch(batch), batch.ids)
        if rows.shape[1:] != (width := self.local.choices.model.shape.classes,):
            raise RunError(
                f"links need {width:,} values for each node, and the backend gives others"
            )
        return rows
