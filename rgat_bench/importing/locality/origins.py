"""Notes, for each value in a forward pass, the node that it belongs to and how far it has read.

A value belongs to a node if it is in that node's row, or in the row of an edge into that node.
The notes are kept for each element of memory, so a view of a tensor needs no rule of its own.
"""

import ctypes
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

NO_FEATURES = -(10**6)
"""Stands in `hops` for a value that depends on edges alone, however many hops are added to it."""


class NotLocalError(Exception):
    """An operation is not known to give on a subgraph what it gives on the whole graph."""


class Origin(NamedTuple):
    node_type: str
    owners: np.ndarray
    """Has the node that each row belongs to."""
    hops: int = NO_FEATURES
    """A row has read the features of nodes up to this many edges away."""
    depth: int = 0
    """A row is right if all nodes fewer than this many edges away have all their edges."""
    source_type: str | None = None
    """Is set only if the values are node ids. Those that are not the owners are of this type."""

    def joined(self, *others: "Origin") -> "Origin":
        """Has read all that the others have."""
        hops, depth = (max(ends) for ends in zip(*(o[2:4] for o in (self, *others)), strict=True))
        return self._replace(hops=hops, depth=depth)

    def one_hop_on(self) -> "Origin":
        return self._replace(hops=self.hops + 1, depth=self.depth + 1)

    def has_rows_of(self, other: "Origin") -> bool:
        return self.node_type == other.node_type and np.array_equal(self.owners, other.owners)


class RowAxis(NamedTuple):
    """Describes a tensor, whose rows lie along `axis`."""

    origin: Origin
    axis: int
    are_own_ids: bool
    """Says whether each value is the id of the node that it belongs to."""

    @property
    def id_type(self) -> str | None:
        return self.origin.node_type if self.are_own_ids else self.origin.source_type


class _Memory(NamedTuple):
    tensor: Tensor
    """Keeps the memory from being used again."""
    origin: Origin | NotLocalError
    owners: np.ndarray | None = None
    contents: bytes | None = None


class Origins:
    """A tensor that has no note is a constant."""

    def __init__(self, node_counts: dict[str, int]) -> None:
        self.every_node = {name: Origin(name, np.arange(n)) for name, n in node_counts.items()}
        self._memories: dict[int, _Memory] = {}
        self._by_length: dict[int, Origin] = {}

    def has(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._memories

    def fault(self, tensor: Tensor) -> NotLocalError | None:
        """Says why the tensor's values are not local, if they are not."""
        origin = self._memories[_address(tensor)].origin if self.has(tensor) else None
        return origin if isinstance(origin, NotLocalError) else None

    def has_changed(self, tensor: Tensor) -> bool:
        """Says whether the tensor's memory has been written since its note was made."""
        noted = self._memories[_address(tensor)].contents if self.has(tensor) else None
        return noted is not None and noted != _contents(tensor)

    def is_every_node(self, origin: Origin) -> bool:
        return origin.has_rows_of(self.every_node[origin.node_type])

    def of_length(self, length: int) -> Origin | None:
        """Returns the nodes, or else the most recently used edges, of which there are this many."""
        nodes = (origin for origin in self.every_node.values() if len(origin.owners) == length)
        return next(nodes, self._by_length.get(length))

    def rows(self, tensor: Tensor) -> RowAxis | None:
        if not self.has(tensor):
            return None
        _, origin, memory, _ = self._memories[_address(tensor)]
        if isinstance(origin, NotLocalError):
            raise origin
        if tensor.shape == (len(origin.owners), 0):  # features of no columns have no memory
            return RowAxis(origin, 0, False)
        owners = _view(memory, tensor)
        axes = [axis for axis in range(owners.ndim) if np.diff(owners, axis=axis).any()]
        if len(axes) != 1:
            raise NotLocalError("mixes the rows of different nodes")
        line = np.moveaxis(owners, axes[0], -1)[(0,) * (owners.ndim - 1)].copy()
        self._by_length[len(line)] = Origin(origin.node_type, line, depth=origin.depth)
        are_own_ids = bool(origin.source_type) and np.array_equal(tensor.numpy(), owners)
        return RowAxis(origin._replace(owners=line), axes[0], are_own_ids)

    def note(self, tensor: Tensor, origin: Origin) -> None:
        """A probe's counts are unlike a module's widths, so the rows' axis shows by its length."""
        axes = [axis for axis, size in enumerate(tensor.shape) if size == len(origin.owners)]
        if len(axes) != 1:
            raise NotLocalError("combines the rows of different nodes")
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        earlier = self._memories.get(_address(tensor))
        if earlier and isinstance(earlier.origin, Origin) and tensor.numel() < size:
            if earlier.origin.source_type != origin.source_type:
                raise NotLocalError("computes with node ids")
            memory = earlier.owners
            merged = origin.joined(earlier.origin)
        elif tensor.numel() < size:
            raise NotLocalError("writes rows into a part of a constant")
        else:
            memory = np.empty(size, np.int32)
            merged = origin
        np.moveaxis(_view(memory, tensor), axes[0], -1)[...] = origin.owners
        self._memories[_address(tensor)] = _Memory(tensor, merged, memory, _contents(tensor))
        self._by_length[len(origin.owners)] = Origin(*origin[:2], depth=origin.depth)

    def mark_non_local(self, tensor: Tensor, fault: NotLocalError) -> None:
        self._memories[_address(tensor)] = _Memory(tensor, fault)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return _address(first) == _address(second)


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage()._cdata
    except (NotImplementedError, RuntimeError):  # a sparse tensor has no memory of its own
        return id(tensor)


def _contents(tensor: Tensor) -> bytes:
    storage = tensor.untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def _view(memory: np.ndarray | None, tensor: Tensor) -> np.ndarray:
    """Views one number for each element of the memory, as the tensor views that memory."""
    assert memory is not None
    strides = [stride * memory.itemsize for stride in tensor.stride()]
    return as_strided(memory[tensor.storage_offset() :], tuple(tensor.shape), strides)
