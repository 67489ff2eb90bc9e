"""Finds the tables whose rows a module reads at the ends of its pairs.

The module is given stand-in pairs, which allow only that. Those tables are its encoder's output,
and all that follows from the rows is its decoder.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rgat_bench.graph.topology import Relation
from rgat_bench.links.recording import Recorder, UnsplitError

_MOVES = {
    *("getitem", "unbind", "select", "t", "transpose", "flip", "view", "reshape", "flatten"),
    *("cat", "stack", "chunk", "split", "squeeze", "to", "long", "contiguous", "clone", "detach"),
}
_READ_NO_VALUES = {"get", "size", "dim", "len", "numel"}
_GATHERING: ContextVar["Gathering"] = ContextVar("gathering")


class Gathering:
    def __init__(self, relation: Relation, count: int, recorder: Recorder | None = None) -> None:
        self._types = relation.source, relation.target
        self._count = count
        self.recorder = recorder
        self._tables: dict[str, list[Tensor]] = {name: [] for name in self._types}

    def run(self, scores_of: Callable[[Tensor], Tensor]) -> Tensor:
        """Each end of each pair has a number of its own, so an index shows which ends it has."""
        pairs = torch.arange(2 * self._count).view(2, -1).as_subclass(_Pairs)
        token = _GATHERING.set(self)
        try:
            return scores_of(pairs)
        finally:
            _GATHERING.reset(token)

    def rows_by_type(self) -> dict[str, Tensor]:
        """Joins each type's tables, in the order in which they were read."""
        if not all(self._tables.values()):
            raise UnsplitError("it does not read a row for each end of a pair")
        found = {}
        for node_type, tables in self._tables.items():
            rows = [each if each.ndim == 2 else each[..., None].flatten(1) for each in tables]
            found[node_type] = torch.cat(rows, 1) if rows[1:] else rows[0]
        return found

    def gathered(self, table: Tensor, index: Tensor) -> Tensor:
        """Returns zeros in place of the rows, since the table may have none of those numbers."""
        numbers = index.tolist()
        sources, targets = [*range(self._count)], [*range(self._count, 2 * self._count)]
        if numbers in (sources, targets):
            return self._rows(table, int(numbers == targets))
        both = self._rows(table, 0), self._rows(table, 1)
        if numbers == sources + targets:
            return torch.cat(both)
        if numbers == [sources, targets]:
            return torch.stack(both)
        if numbers == [[*pair] for pair in zip(sources, targets, strict=True)]:
            return torch.stack(both, 1)
        raise UnsplitError("it selects or reorders the pairs")

    def _rows(self, table: Tensor, side: int) -> Tensor:
        if self.recorder and self.recorder.has_made(table):
            raise UnsplitError("it reads one pair's values for another")
        tables = self._tables[self._types[side]]
        # Tracing repeats each move on integers, to see where its columns go.
        if table.is_floating_point() and not any(each is table for each in tables):
            tables.append(table)
        rows = table.new_zeros(self._count, *table.shape[1:])
        if not self.recorder:
            return rows
        place = next((n for n, each in enumerate(tables) if each is table), 0)
        first_column = sum(each.shape[1:].numel() for each in tables[:place])
        return self.recorder.rows(side, first_column, rows)


class _Pairs(Tensor):
    @classmethod
    def __torch_function__(
        cls, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        name = function.__name__.strip("_")
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            gathering = _GATHERING.get(None)
            if gathering and (gather := _table_and_index(name, args, kwargs)):
                return gathering.gathered(*gather)
            tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
            if name in _MOVES | _READ_NO_VALUES and all(type(each) is cls for each in tensors):
                return tree_map_only(
                    Tensor, lambda t: t.as_subclass(cls), function(*args, **kwargs)
                )
            if gathering and gathering.recorder:  # at other times, the importer may be looking
                raise UnsplitError(f"it uses the pairs in {name}, and not only to read rows")
            return function(*args, **kwargs)


def _table_and_index(name: str, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    table = index = None
    if name == "getitem":
        table, index = args
        if type(index) is tuple and all(each is ... or each == slice(None) for each in index[1:]):
            index = index[0]
    elif name == "index_select":
        given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
        if given["dim"] in (0, -given["input"].ndim):
            table, index = given["input"], given["index"]
    elif name == "embedding" and kwargs.get("max_norm") is None:
        index, table = args[:2]
    return (table, index) if type(index) is _Pairs and type(table) is not _Pairs else None
