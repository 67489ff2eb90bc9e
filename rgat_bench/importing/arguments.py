"""Puts a graph's tensors into the objects that a module takes: dicts, matrices or a `Data`."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor

from rgat_bench.graph.source import MATRIX, GraphSource, MatrixForm
from rgat_bench.graph.topology import Attribute, Relation, Schema
from rgat_bench.importing.probes import Probe
from rgat_bench.importing.signatures import Signature, Source
from rgat_bench.options.settings import MAX_HOPS


class Form(NamedTuple):
    """Holds what a module could notice of the user's graph, other than its values."""

    schema: Schema
    """Has the types and the relations in the user's order."""
    featureless: frozenset[str]
    """These types have no `x`."""
    zero_width_types: frozenset[str]
    empty_parts: frozenset[str | Relation]
    outline: Data | HeteroData | None

    @classmethod
    def of(cls, dataset: GraphSource) -> "Form":
        zero_width = dataset.form.zero_width_types
        featureless = dataset.form.featureless - dataset.form.wide_features.keys() - zero_width
        return cls(
            dataset.schema, featureless, zero_width, dataset.empty_parts, dataset.form.outline
        )

    @property
    def owners(self) -> list[str | Relation]:
        return [*self.schema.widths, *self.schema.relations]


def arguments_for(signature: Signature, given: Probe, form: Form) -> dict[str, Any]:
    """As in PyG, a value that the graph lacks is None, or is left out of a dict."""

    def value_of(source: Source | str) -> object:
        if source == Source.NOTHING:
            return None
        if source == Source.GRAPH:
            return graph_object(signature, given, form)
        values = _by_owner(source, given, form)
        if not signature.takes_dicts:
            return next(iter(values.values()), None)
        return {_plain(owner): values[owner] for owner in form.owners if owner in values}

    return {name: value_of(source) for name, source in signature.arguments.items()}


def _by_owner(source: Source | str, given: Probe, form: Form) -> dict[Any, Any]:
    if isinstance(source, str):
        return {owner: rows for (owner, name), rows in given.attributes.items() if name == source}
    if source == Source.FEATURES:
        return {name: rows for name, rows in given.x.items() if name not in form.featureless}
    if source in (Source.NODES_TO_TRIM, Source.EDGES_TO_TRIM):
        owners = given.x if source == Source.NODES_TO_TRIM else given.edge_index
        return {owner: [0] * MAX_HOPS for owner in owners}
    return given.matrices if source == Source.MATRIX else given.edge_index


def graph_object(signature: Signature, given: Probe, form: Form) -> Data | HeteroData:
    """Fills in the outline of the user's own object, so that all its parts keep their order."""
    kind = HeteroData if signature.takes_dicts else Data
    data = copy.copy(form.outline) if isinstance(form.outline, kind) else kind()
    stores = {
        owner: data[_plain(owner)] if signature.takes_dicts else data.stores[0]
        for owner in form.owners
    }
    unfilled = {(id(store), key) for store in data.stores for key in store}
    for owner, key, value in _entries(signature, given, form):
        store = stores[owner]
        if key != "num_nodes" or key in store or owner in form.featureless:
            store[key] = value
            unfilled.discard((id(store), key))
    for store in data.stores:
        for key in [key for key in store if (id(store), key) in unfilled]:
            del store[key]
    return data


def _entries(signature: Signature, given: Probe, form: Form) -> Iterator[tuple[Any, str, Any]]:
    for key in ["x", *sorted(signature.graph_keys)]:
        source = Source(key) if key in ("x", "edge_index", MATRIX) else key
        yield from ((owner, key, value) for owner, value in _by_owner(source, given, form).items())
    yield from ((name, "num_nodes", rows.size(0)) for name, rows in given.x.items())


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
    edges = edges[:, order]
    values = None if values is None else values[order]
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
