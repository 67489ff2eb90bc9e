"""The records that Python passes to the compiled driver. Fields are int64, often addresses."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np


class Rows(NamedTuple):
    """Node `n` is row `ids[n]`, times `scales[ids[n]]`. An address of 0 stands for none."""

    address: int
    width: int
    row_bytes: int
    scales: int = 0
    ids: int = 0


class Product(NamedTuple):
    kernel: int
    panels: int
    heads: int
    head_width: int
    tile_stride: int
    tile_rows: int
    """This many targets are aggregated before they are projected."""


class Scorer(NamedTuple):
    kernel: int = 0
    vectors: int = 0
    group_bytes: int = 0
    """The bytes between the vectors of one group of four heads and those of the next."""


class CompiledTerm(NamedTuple):
    """Holds a term's kernels and packed weights, which are the same for every batch."""

    number: int
    aggregator: int
    product: Product
    mix_one: int
    add_projected: int
    shifts: int = 0
    """Over balanced rows, this has what the columns' centres add to each output."""
    # The rest is for attention.
    mix_group: int = 0
    source_scorer: Scorer = Scorer()
    target_scorer: Scorer = Scorer()
    softmax: int = 0
    slope: int = 0
    score_shifts: int = 0
    """Has what the centres of both ends add to each head's scores."""


class BoundTerm(NamedTuple):
    """Binds a term to the rows and edges of one batch."""

    term: CompiledTerm
    source: Rows
    target: Rows
    offsets: int = 0
    sources: int = 0
    edge_weights: int = 0
    """A float for each edge, for the aggregator that normalises."""
    is_projected: int = 0
    """Whether the source rows have been projected already."""
    source_scores: int = 0
    """The term that projects the sources writes these, and the term that sums them reads them."""


class Epilogue(NamedTuple):
    """Holds the kernel that adds the bias, activates and stores a task's sums."""

    kernel: int
    bias: int
    slope: int
    operations: int
    """Lists a kernel and its constants for each activation or norm that must run before it."""
    operation_count: int


class Task(NamedTuple):
    """A range of targets for which one thread runs every term."""

    first_term: int
    end_term: int
    first_target: int
    end_target: int
    epilogue: Epilogue
    out: Rows
    sum_stride: int
    after: int
    """This many tasks must be done before this one starts."""
    update: int


@cache
def record_type(kind: type) -> np.dtype:
    fields = kind.__annotations__.items()
    return np.dtype([(name, np.int64 if of is int else record_type(of)) for name, of in fields])


def records(kind: type, items: Sequence[tuple]) -> np.ndarray:
    return np.array(items, record_type(kind))


def address_of(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data
