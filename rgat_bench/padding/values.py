"""Measures, selects and pads one attribute of a PyG graph, whatever kind of value it holds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgat_bench.errors import reading
from rgat_bench.padding.size import AnyData

NO_MEMBERS = torch.empty(0, dtype=torch.long)


@dataclass(frozen=True)
class Attribute:
    """Wraps one attribute. Its leaves are what PyG joins: the value, or its dict or list items."""

    graph: AnyData
    store: Any
    name: str

    def __str__(self) -> str:
        owner = "" if self.store._key is None else f" of type {self.store._key!r}"
        return f"attribute {self.name!r}{owner}"

    def naming_errors(self) -> AbstractContextManager[None]:
        """Turns an error from torch or PyG into an `InputError` that names the attribute."""
        return reading(self, "usable in a batch of fixed size")

    def mapped(self, change: Callable[[str, Any], Any]) -> Any:
        """Returns the value with each leaf replaced by `change(name, leaf)`."""

        def walk(name: str, value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: walk(str(key), item) for key, item in value.items()}
            if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
                return [walk(name, item) for item in value]
            return change(name, value)

        with self.naming_errors():
            return walk(self.name, self.store[self.name])

    def leaves(self) -> list[tuple[str, Any]]:
        found: list[tuple[str, Any]] = []
        self.mapped(lambda name, leaf: found.append((name, leaf)))
        return found

    def dim(self, name: str, leaf: Tensor) -> int | None:
        """Returns the dimension on which PyG joins a leaf, or None if it stacks them."""
        dim = self.graph.__cat_dim__(name, leaf, self.store)
        return None if dim is None or not leaf.dim() else dim % leaf.dim()

    def increment(self, name: str, leaf: Any) -> Tensor:
        """Returns what PyG adds to this leaf in the next graph. It is 0 unless the leaf is ids."""
        with self.naming_errors():
            is_number = isinstance(leaf, Tensor | int | float)
            return torch.as_tensor(self.graph.__inc__(name, leaf, self.store) if is_number else 0)

    def length(self) -> int | None:
        """Returns the number of members that every leaf has, if there is one."""

        def of(name: str, leaf: Any) -> int | None:
            if isinstance(leaf, Tensor) and (dim := self.dim(name, leaf)) is not None:
                return leaf.shape[dim]
            return len(leaf) if isinstance(leaf, list | tuple) else None

        lengths = {of(*leaf) for leaf in self.leaves()}
        return lengths.pop() if len(lengths) == 1 else None

    def shape(self, any_length: bool = False) -> Any:
        """Describes what must be equal in graphs whose values are joined."""

        def of(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return "a number" if isinstance(leaf, int | float) else "an object"
            free = self.dim(name, leaf) if any_length else None
            return tuple(-1 if dim == free else size for dim, size in enumerate(leaf.shape))

        return self.mapped(of)

    def selected(self, members: Tensor, length: int = 0, pad_value: float = 0) -> Any:
        """Returns these members' values, padded to `length`."""
        missing = max(0, length - len(members))

        def select(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return [leaf[member] for member in members.tolist()] + [None] * missing
            dim = self.dim(name, leaf) or 0
            kept = leaf.index_select(dim, members.to(leaf.device))
            return torch.cat([kept, self.blank(name, leaf, pad_value, missing)], dim)

        return self.mapped(select)

    def blank(self, name: str, leaf: Any, pad_value: float, length: int | None = None) -> Any:
        """Returns padding for `length` members, or for a whole graph."""
        if isinstance(leaf, Tensor):
            shape = list(leaf.shape)
            if length is not None:
                shape[self.dim(name, leaf) or 0] = length
            # A mask such as `train_mask` must not select the padding.
            return leaf.new_full(shape, False if leaf.dtype == torch.bool else pad_value)
        if isinstance(leaf, int | float):
            return False if isinstance(leaf, bool) else type(leaf)(pad_value)
        if isinstance(leaf, list | tuple):
            return [None] * (length or 0)
        return type(leaf)() if isinstance(leaf, np.generic) else ""  # PyG drops a None


def attributes_of(graph: AnyData) -> Iterator[Attribute]:
    for store in graph.stores:
        # PyG recomputes these two for a batch.
        names = [name for name in store if name not in ("num_nodes", "ptr")]
        yield from (Attribute(graph, store, name) for name in names)
