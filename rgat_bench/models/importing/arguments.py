"""Puts a graph's tensors into the objects that a module takes: dicts, matrices or a `Data`."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor

from rgat_bench.graph.dataset import MATRIX, MatrixForm
from rgat_bench.graph.topology import Attribute, Relation
from rgat_bench.models.importing.probes import Probe
from rgat_bench.models.importing.signatures import Signature, Source
from rgat_bench.settings import MAX_HOPS


def arguments_for(
    signature: Signature, given: Probe, featureless: frozenset[str]
) -> dict[str, Any]:
    """As in PyG's `x_dict`, a type without features is left out of a dict."""
    x = {name: rows for name, rows in given.x.items() if name not in featureless}

    def by_owner(source: Source | str) -> dict[Any, Any]:
        if isinstance(source, str):
            return {
                owner: rows for (owner, name), rows in given.attributes.items() if name == source
            }
        if source == Source.FEATURES:
            return x if signature.takes_dicts else given.x
        if source in (Source.NODES_TO_TRIM, Source.EDGES_TO_TRIM):
            owners = given.x if source == Source.NODES_TO_TRIM else given.edge_index
            return {owner: [0] * MAX_HOPS for owner in owners}
        return given.matrices if source == Source.MATRIX else given.edge_index

    def graph() -> Data | HeteroData:
        data = HeteroData() if signature.takes_dicts else Data()

        def put(key: str, values: dict[Any, Any]) -> None:
            for owner, value in values.items():
                (data[_plain(owner)] if signature.takes_dicts else data)[key] = value

        put("x", x)
        put("num_nodes", {name: rows.size(0) for name, rows in given.x.items()})
        for key in sorted(signature.graph_keys):
            put(key, by_owner(Source(key) if key in ("edge_index", MATRIX) else key))
        return data

    def value_of(source: Source | str) -> object:
        if source in (Source.GRAPH, Source.NOTHING):
            return graph() if source == Source.GRAPH else None
        values = {_plain(owner): value for owner, value in by_owner(source).items()}
        return values if signature.takes_dicts else next(iter(values.values()))

    return {name: value_of(source) for name, source in signature.arguments.items()}


def matrices_for(signature: Signature, given: Probe, dtype: torch.dtype) -> dict[Relation, Any]:
    if not (signature.takes_matrix and signature.matrix_form):
        return {}
    return {
        relation: _matrix(
            signature.matrix_form,
            edges,
            given.attributes.get(Attribute(relation, signature.matrix_values)),
            (len(given.x[relation.target]), len(given.x[relation.source])),
            dtype,
        )
        for relation, edges in given.edge_index.items()
    }


def _matrix(
    form: MatrixForm,
    edges: Tensor,
    values: Tensor | None,
    size: tuple[int, int],
    dtype: torch.dtype,
) -> Any:
    """A repeated edge stays two entries, except in COO, which torch keeps coalesced."""
    major, minor = (0, 1) if form == "csc" else (1, 0)
    order = (edges[major] * size[major] + edges[minor]).argsort(stable=True)
    edges, values = edges[:, order], None if values is None else values[order]
    if form == "SparseTensor":
        return SparseTensor(
            row=edges[1], col=edges[0], value=values, sparse_sizes=size, is_sorted=True
        )
    values = torch.ones(len(order), dtype=dtype, device=edges.device) if values is None else values
    shape = (*size, *values.shape[1:])
    if form == "coo":
        return torch.sparse_coo_tensor(
            edges.flip(0), values, shape, check_invariants=False
        ).coalesce()
    offsets = torch.searchsorted(edges[major].contiguous(), torch.arange(size[minor] + 1).to(edges))
    make = torch.sparse_csc_tensor if form == "csc" else torch.sparse_csr_tensor
    return make(offsets, edges[minor].contiguous(), values, shape, check_invariants=False)


def _plain(owner: str | Relation) -> str | tuple:
    return owner if isinstance(owner, str) else tuple(owner)
