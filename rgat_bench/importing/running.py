"""Runs a user's module as it is: on a batch's subgraph, or on the whole graph."""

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
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import RowReader
from rgat_bench.graph.topology import Attribute, Relation
from rgat_bench.host.machine import require_memory
from rgat_bench.importing.allocations import Allocations
from rgat_bench.importing.calling import Call, Caller, CallStack, tensors_in
from rgat_bench.importing.probes import Probe, agree, spread_rows
from rgat_bench.network.edges import edges_for
from rgat_bench.records.timeline import LAYER_NAMES
from rgat_bench.sampling.subgraph import Subgraph

APPROXIMATE = "--fanouts gives an approximate answer, from sampled subgraphs"
SpareEdges = Literal["if it fails", "if few", "always"]
_EDGE_BYTES = 16


class TooLargeError(InputError):
    pass


class WholeGraph:
    def __init__(
        self, dataset: Dataset, reason: str, attributes: Mapping[Attribute, np.ndarray]
    ) -> None:
        """`reason` names the layer that needs the whole graph, and says why."""
        self.node_counts, self._reason = dataset.node_counts, reason
        self._readers = {name: dataset.given_rows(name) for name in self.node_counts}
        rows = sum(n * dataset.example_rows(t).nbytes for t, n in self.node_counts.items())
        edges = sum(len(sources) for _, sources in dataset.graph.adjacency.values())
        copies = _EDGE_BYTES * edges + sum(values.nbytes for values in attributes.values())
        require_room(rows + 2 * copies, "the graph", reason)  # each pass makes its own copies
        self.attributes = {key: torch.tensor(values) for key, values in attributes.items()}
        given = dataset.given_edges()
        self._has_lost_order = given is None
        arrays = given or {r: each.edge_index() for r, each in dataset.graph.adjacency.items()}
        self._edges = {relation: torch.from_numpy(array) for relation, array in arrays.items()}

    def grown(self, additions: Additions) -> "WholeGraph":
        """The new edges come after the others."""
        whole = copy.copy(self)
        whole.node_counts = additions.node_counts
        whole._edges = self._edges | {
            relation: torch.cat([self._edges[relation], torch.tensor(edges)], 1)
            for relation, edges in additions.edges.items()
        }
        whole.attributes = self.attributes | {
            key: torch.cat([self.attributes[key], torch.tensor(rows)])
            for key, rows in additions.attributes.items()
        }
        return whole

    def edge_index(self, device: torch.device | str) -> dict[Relation, Tensor]:
        return {relation: edges.to(device, copy=True) for relation, edges in self._edges.items()}

    def with_rows(self, x: Mapping[str, Tensor]) -> Probe:
        """Copies the rest to the rows' device, since a module may change its arguments in place."""
        device = next(iter(x.values())).device
        attributes = {key: rows.to(device, copy=True) for key, rows in self.attributes.items()}
        return Probe(dict(x), self.edge_index(device), attributes)

    def rows(self, readers: Mapping[str, RowReader]) -> dict[str, Tensor]:
        return {name: read(np.arange(self.node_counts[name])) for name, read in readers.items()}

    def output(
        self,
        caller: Caller,
        stack: CallStack | None = None,
        features: Mapping[str, RowReader] | None = None,
        order: Mapping[Relation, Tensor] | None = None,
    ) -> Tensor:
        """Makes one pass, by default on the graph as given. What would not fit is refused."""
        calls = stack or CallStack()
        given = self.with_rows(self.rows(features or self._readers)).with_edges(order or {})

        def check(needed: int) -> None:
            require_room(needed, f"one step of {calls.culprit()}", self._reason)

        typed = caller.typed(given)
        with calls.watching(caller.module), Allocations(check):
            return caller.output(typed)

    def require_order_not_to_matter(self, caller: Caller) -> None:
        """Where a store has only its own order of edges, any other must give the same output."""
        if not self._has_lost_order:
            return
        stored, other, rng = _Totals(), _Totals(), np.random.default_rng(0)
        expected = self.output(caller, stored)
        shuffled = {
            r: torch.from_numpy(rng.permutation(e.shape[1])) for r, e in self._edges.items()
        }
        try:
            if agree(self.output(caller, other, order=shuffled), expected):
                return
        except TooLargeError:
            raise
        except Exception:  # an LSTM demands sorted targets
            pass
        pairs = zip(stored.totals, other.totals, strict=False)
        differing = (call for (call, a), (_, b) in pairs if not np.isclose(a, b, rtol=1e-6))
        layer = next(differing, other.culprit()) or "forward"
        raise InputError(
            f"the model's {layer} depends on the order of the edges, which a shared store does "
            f"not keep; give the graph itself, or else {APPROXIMATE}"
        )


def require_room(needed: int, what: str, reason: str) -> None:
    """`reason` says why the model runs on the whole graph."""
    try:
        require_memory(needed, what)
    except InputError as error:
        raise TooLargeError(
            f"the model must run on the whole graph, because {reason}, and {error}; {APPROXIMATE}"
        ) from None


class _Totals(CallStack):
    """Notes one number for the output of each convolution, to find the first that differs."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: list[tuple[str, float]] = []

    def returned(self, call: Call, output: object) -> None:
        if isinstance(call.layer, MessagePassing):
            total = sum(float(tensor.double().square().sum()) for tensor in tensors_in(output))
            self.totals.append((str(call), total))


class _Batch(NamedTuple):
    subgraph: Subgraph | None
    edge_index: dict[Relation, Tensor]
    offset: int
    """This many spare nodes come before the subgraph's."""


_BATCH: ContextVar[_Batch] = ContextVar("batch")


class ModuleRunner(NamedTuple):
    caller: Caller
    exact_rows: dict[str, RowReader] = {}  # noqa: RUF012
    """These types' rows are read as the user gave them, in place of their fp32 form."""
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
    def of(cls, caller: Caller, **fields: Any) -> "ModuleRunner":
        """Copies the spare rows, since the user may change the attributes or their file."""
        rows = {key: spread_rows(values, 1) for key, values in caller.attributes.items()}
        return cls(caller, spare_rows=rows, **fields)

    def prepared(self, device: str, dtype: torch.dtype) -> "ModuleRunner":
        """Returns a runner with its own copy of the module. In fp32, that keeps its own types."""
        caller = self.caller.converted(device, None if dtype == torch.float32 else dtype)
        for name, layer in caller.module.named_modules():
            if isinstance(layer, MessagePassing):
                LAYER_NAMES[layer] = f"{name} ({type(layer).__name__})"
            if self.weighs_by_degree and counts_degrees(layer):
                unweighted = copy.copy(layer)
                unweighted.normalize = False
                layer.forward = partial(_with_whole_degrees, copy.copy(layer), unweighted)
        return self._replace(caller=caller)

    def on_subgraph(
        self,
        seeds: np.ndarray,
        nodes: Mapping[str, Tensor],
        x: Mapping[str, Tensor],
        edge_index: Mapping[Relation, Tensor],
        subgraph: Subgraph | None,
    ) -> Tensor:
        """Runs the module as on a batch of `NeighborLoader`. A GPU's sampler has no `subgraph`."""
        seed_type, device = self.caller.seed_type, x[self.caller.seed_type].device
        exact = {t: read(nodes[t].cpu().numpy()).to(device) for t, read in self.exact_rows.items()}
        attributes = {
            key: torch.from_numpy(subgraph.read(key)).to(device)
            for key in self.caller.attributes
            if subgraph
        }
        given = Probe({**x, **exact}, dict(edge_index), attributes)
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

    def _output(self, given: Probe, subgraph: Subgraph | None, offset: int) -> Tensor:
        token = _BATCH.set(_Batch(subgraph, given.edge_index, offset))
        try:
            return self.caller(given)[offset:]
        finally:
            _BATCH.reset(token)

    def on_whole_graph(self, whole: WholeGraph, x: Mapping[str, Tensor]) -> Tensor:
        device = x[self.caller.seed_type].device
        exact = {name: rows.to(device) for name, rows in whole.rows(self.exact_rows).items()}
        return self.caller(whole.with_rows({**x, **exact}))

    def _with_spare_edges(self, given: Probe) -> Probe:
        """Layers fail on an empty tensor, and PyG's median on a first or last isolated node."""
        x, edges, attributes = dict(given.x), dict(given.edge_index), dict(given.attributes)
        empty = self.caller.form.empty_parts
        for relation in edges.keys() - empty:
            each, counts = edges[relation], (len(x[relation.source]), len(x[relation.target]))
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
