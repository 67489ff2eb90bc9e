"""Reads the edges of a graph that has PyG's sparse `adj_t`, whose rows are the targets."""

from typing import Any, NamedTuple

import numpy as np
import torch

from rgat_bench.datasets.pyg_objects import require_sound
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import as_array
from rgat_bench.graph.source import MATRIX, MatrixForm
from rgat_bench.graph.topology import edge_keys

_FORMS: dict[object, MatrixForm] = {
    torch.sparse_csr: "csr",
    torch.sparse_csc: "csc",
    torch.sparse_coo: "coo",
}


class Matrix(NamedTuple):
    form: MatrixForm
    edges: np.ndarray
    """Has sources above targets."""
    values: np.ndarray | None
    """Is None if they are all one."""

    @classmethod
    def of(cls, given: Any, where: str) -> "Matrix":
        if type(given).__name__ == "SparseTensor":
            form: MatrixForm = "SparseTensor"
            targets, sources, values = given.coo()
        elif getattr(given, "layout", None) in _FORMS:
            require_sound(given, f"{where}'s {MATRIX}")
            form = _FORMS[given.layout]
            entries = given.to_sparse_coo()
            entries = entries.coalesce() if form == "coo" else entries
            targets, sources = entries._indices()
            values = entries._values()
        else:
            raise InputError(f"{where} has an {MATRIX} that is not a sparse matrix")
        is_plain = values is None or (
            values.is_floating_point() and values.ndim == 1 and (values == 1).all()
        )
        return cls(
            form, as_array(torch.stack([sources, targets])), None if is_plain else as_array(values)
        )

    @classmethod
    def beside(cls, given: Any, edges: np.ndarray) -> "Matrix":
        """Puts the values in the order of the graph's edge index."""
        try:
            matrix = cls.of(given, "the graph")
        except InputError:
            return cls("other edges", edges, None)
        ours = edge_keys(*matrix.edges)
        theirs = edge_keys(*edges)
        our_order = ours.argsort(kind="stable")
        their_order = theirs.argsort(kind="stable")
        if not np.array_equal(ours[our_order], theirs[their_order]):
            return cls("other edges", edges, None)
        values = None if matrix.values is None else matrix.values[our_order[their_order.argsort()]]
        return cls(matrix.form, edges, values)
