"""Runs a user's module as it is, on a batch's subgraph."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import GCNConv, MessagePassing

from rgat_bench.errors import InputError
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import Attribute, Owner, Relation
from rgat_bench.importing.calling import Caller, ModuleError
from rgat_bench.importing.probes import Probe, agree, spread_rows
from rgat_bench.network.edges import edges_for
from rgat_bench.records.timeline import LAYER_NAMES
from rgat_bench.sampling.subgraph import Subgraph

SpareEdges = Literal["if it fails", "if few", "always"]
_PROBE_NODES = 13


class _Batch(NamedTuple):
    subgraph: Subgraph | None
    edge_index: dict[Relation, Tensor]
    offset: int
    """This many spare nodes come before the subgraph's."""


_BATCH: ContextVar[_Batch] = ContextVar("batch")


class SubgraphRunner(NamedTuple):
    caller: Caller
    spare_edges: SpareEdges = "if few"
    """Says when each relation gets a first and a last edge, between nodes that are added.

    A module may fail on a subgraph that has one node or edge of some kind, or none. What is empty
    in the whole graph stays empty, since the module may skip that.
    """
    weighs_by_degree: bool = False
    """Each `GCNConv` gets the whole graph's degrees."""
    spare_rows: dict[Attribute, Tensor] = {}  # noqa: RUF012
    """Has the row of each attribute that a spare node or edge gets."""

    @classmethod
    def of(cls, caller: Caller, **fields: Any) -> "SubgraphRunner":
        """Copies the spare rows, since the user may change the attributes or their file."""
        rows = {key: spread_rows(values, 1) for key, values in caller.attributes.items()}
        return cls(caller, spare_rows=rows, **fields)

    def with_caller(self, caller: Caller) -> "SubgraphRunner":
        """Changes the caller's module, which must be a copy that nobody else runs."""
        for name, layer in caller.module.named_modules():
            if isinstance(layer, MessagePassing):
                LAYER_NAMES[layer] = f"{name} ({type(layer).__name__})"
            if self.weighs_by_degree and counts_degrees(layer):
                unweighted = copy.copy(layer)
                unweighted.normalize = False
                layer.forward = partial(_with_whole_degrees, copy.copy(layer), unweighted)
        return self._replace(caller=caller)

    def run(
        self,
        seeds: np.ndarray,
        x: Mapping[str, Tensor],
        edge_index: Mapping[Relation, Tensor],
        subgraph: Subgraph | None,
    ) -> Tensor:
        """Runs the module as on a batch of `NeighborLoader`. A GPU's sampler has no `subgraph`."""
        seed_type = self.caller.seed_type
        device = x[self.caller.seed_type].device
        attributes = {
            key: torch.from_numpy(subgraph.read(key)).to(device)
            for key in self.caller.attributes
            if subgraph
        }
        given = Probe(dict(x), dict(edge_index), attributes)
        if subgraph and subgraph.groups:  # a seed is a repeat only within its own group
            seeds = subgraph.keys_of(seed_type)[: len(seeds)]
        _, firsts, copies = np.unique(seeds, return_index=True, return_inverse=True)
        if len(firsts) < len(seeds):
            # The second row of a repeated seed would change degrees, and hide a self-loop.
            first = torch.arange(len(x[seed_type]), device=device)
            first[: len(seeds)] = torch.from_numpy(firsts[copies]).to(device)
            if not subgraph:  # a GPU's sampler lets any of the rows send
                given.edge_index.update(
                    (r, torch.stack([first[e[0]], e[1]]))
                    for r, e in edge_index.items()
                    if r.source == seed_type
                )
            given = given.with_edges(
                {r: first[e[1]] == e[1] for r, e in edge_index.items() if r.target == seed_type}
            )
        empty = self.caller.form.empty_parts
        has_few = any(count < 2 for part, count in given.counts.items() if part not in empty)
        places = firsts[copies]
        if self.spare_edges == "always" or (has_few and self.spare_edges == "if few"):
            return self._output(self._with_spare_edges(given), subgraph, 1)[places]
        if has_few:
            with suppress(IndexError, RuntimeError, ValueError, InputError):
                return self._output(given.copied(), subgraph, 0)[places]
            return self._output(self._with_spare_edges(given), subgraph, 1)[places]
        return self._output(given, subgraph, 0)[places]

    @torch.no_grad()
    def notices_lack_of(self, part: Owner, source: GraphSource) -> bool:
        """Says whether a local module takes other steps once this type or relation is empty."""
        relations = (r for r in source.schema.relations if part in (r.source, r.target))
        lacking = self.caller.probe(source, _PROBE_NODES).without({part, *relations})
        with suppress(ModuleError):  # then it has no answer of its own
            own = self.caller.on(lacking)
            return not agree(self.caller.on(self._with_spare_edges(lacking))[1 : len(own) + 1], own)
        return False

    def _output(self, given: Probe, subgraph: Subgraph | None, offset: int) -> Tensor:
        token = _BATCH.set(_Batch(subgraph, given.edge_index, offset))
        try:
            return self.caller(given)[offset:]
        finally:
            _BATCH.reset(token)

    def _with_spare_edges(self, given: Probe) -> Probe:
        """Layers fail on an empty tensor, and PyG's median on a first or last isolated node."""
        x = dict(given.x)
        edges = dict(given.edge_index)
        attributes = dict(given.attributes)
        empty = self.caller.form.empty_parts
        for relation in edges.keys() - empty:
            each = edges[relation]
            counts = (len(x[relation.source]), len(x[relation.target]))
            last = each.new_tensor([[counts[0] + 1], [counts[1] + 2]])
            edges[relation] = torch.cat([each.new_zeros(2, 1), each + 1, last], 1)
        for key in (key for key in given.attributes if key.owner not in empty):
            row = self.spare_rows[key].to(rows := attributes[key])
            attributes[key] = torch.cat(
                [row, rows, row] if key.is_of_edges else [row, rows, row, row]
            )
        for name in x.keys() - empty:
            row = self.caller.examples[name].to(x[name])
            x[name] = torch.cat([row, x[name], row, row])
        return Probe(x, edges, attributes)


def counts_degrees(layer: nn.Module) -> bool:
    is_gcn = type(layer).forward is GCNConv.forward and "forward" not in vars(layer)
    return is_gcn and bool(layer.normalize) and layer.flow == "source_to_target"


def _with_whole_degrees(
    stock: Any, unweighted: Any, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None
) -> Tensor:
    """Stands in for `GCNConv.forward`. Edges that the module has changed get their own degrees."""
    subgraph, given, offset = _BATCH.get()
    is_plain = edge_weight is None and getattr(edge_index, "layout", None) == torch.strided
    within_types = {r: edges for r, edges in given.items() if is_plain and r.source == r.target}
    matches = [r for r, edges in within_types.items() if edges is edge_index] or [
        r for r, edges in within_types.items() if torch.equal(edges, edge_index.long())
    ]
    if not (matches and subgraph):
        return stock.forward(x, edge_index, edge_weight)
    edges, weights = edges_for(subgraph.with_every_target(), matches[0], stock.add_self_loops, True)
    index = torch.from_numpy(edges.edge_index() + offset).to(x.device)
    return unweighted.forward(x, index, torch.from_numpy(weights).to(x))
