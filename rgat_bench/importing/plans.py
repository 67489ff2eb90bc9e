"""Presents a user's module as a model. There are three plans, and each can run the module."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.features import RowReader
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import Attribute, Graph, Owner, Relation
from rgat_bench.graph.versions import GraphStore, GraphVersion
from rgat_bench.host.devices import CPU
from rgat_bench.host.forks import cached_property
from rgat_bench.importing.calling import Caller, ModuleError, TooLargeError
from rgat_bench.importing.categories import X, categories_of, category_fault, types_of
from rgat_bench.importing.own_pass import own_output
from rgat_bench.importing.probes import FITTING_NODES, Probe
from rgat_bench.importing.propagations import NORMALISING
from rgat_bench.importing.subgraphs import SpareEdges, SubgraphRunner, counts_degrees
from rgat_bench.importing.trials import ValueTrials, runs_on
from rgat_bench.importing.whole_graph import WholeGraph
from rgat_bench.models.base import WHOLE_GRAPH, AsOf, Model, Shape
from rgat_bench.network.description import Network
from rgat_bench.network.interpreter import run_on_subgraph
from rgat_bench.options.settings import EVERY_EDGE
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

_PROBE_NODES = 7
_VERIFYING = "it is being verified"
_Plan = TypeVar("_Plan", bound="Plan")


class Imported(NamedTuple):
    """Holds what importing has found for one node type, whichever plan follows from it."""

    caller: Caller
    source: GraphSource
    graph: Graph
    """Has the attributes that the module takes."""
    outputs: int
    widest_row: int
    digest: str
    plan_for_type: Callable[[str, GraphSource], "Plan"]


class Plan(Model):
    """With every edge kept, each plan gives the module's own forward pass over the whole graph."""

    drops_edges = False

    def __init__(self, imported: Imported, fanouts: tuple[int, ...], obstacle: str | None) -> None:
        caller = imported.caller
        schema = imported.source.schema._replace(seed_type=caller.seed_type)
        features = schema.widths[schema.seed_type]
        super().__init__(schema, Shape(features, imported.outputs, 0, 0, len(fanouts)))
        self.module = caller.module
        self.caller = caller
        """Calls the user's module with none of its layers replaced."""
        self.fanouts = fanouts
        self.obstacle = obstacle
        self.attributes = imported.graph.attributes
        self.widest_row = imported.widest_row
        self.weights_digest = imported.digest
        self.exact_types = _exact_types(caller, imported.source)
        layers = (each for each in caller.module.modules() if isinstance(each, MessagePassing))
        self.convolution_names = tuple(dict.fromkeys(type(each).__name__ for each in layers))
        self._plan_for_type = imported.plan_for_type
        self._source: GraphSource | GraphStore = imported.source
        self._trials = ValueTrials()

    def prepared(self: _Plan, device: str, dtype: torch.dtype) -> _Plan:
        """Returns the plan with its own copy of the module. In fp32, that keeps its own types."""
        return self._calling(self.caller.converted(device, _unless_fp32(dtype)))

    def following(self: _Plan, store: GraphStore) -> _Plan:
        plan = copy.copy(self)
        plan._source = store
        return plan

    def for_type(self, node_type: str, source: GraphSource) -> "Plan":
        return self._plan_for_type(node_type, source)

    def learned_rows(self) -> dict[str, str]:
        return {str(table.owner): table.name for table in self.caller.own_tables}

    def require_rows(self, node_type: str, rows: np.ndarray) -> None:
        example = self.caller.examples[node_type]
        if example.dtype.is_floating_point:
            return
        kind = example.numpy().dtype
        with np.errstate(invalid="ignore"):
            if not (rows.astype(kind) == rows).all():
                raise InputError(
                    f"the model takes {node_type}'s features in {kind}, and these are not"
                )

    def require_to_run(
        self, rows: Mapping[str, np.ndarray], attributes: Mapping[Attribute, np.ndarray]
    ) -> None:
        new = {Attribute(name, X): each for name, each in rows.items()}
        new |= {key: each for key, each in attributes.items() if key in self.caller.attributes}
        self._trials.require(self.caller, new, self._graph_for_trials)

    def as_network(self) -> Network:
        raise InputError(f"the model has no description, because {self.obstacle}")

    @torch.no_grad()
    def output_as_given(self, source: GraphSource) -> Tensor | None:
        if self.drops_edges or (given := source.given_object()) is None:
            return None
        with suppress(TooLargeError):
            return own_output(self.caller, given, _VERIFYING)
        return None

    def _calling(self: _Plan, caller: Caller) -> _Plan:
        """Returns the plan with this caller, whose module nobody else runs."""
        raise NotImplementedError

    def _graph_for_trials(self, nodes: int) -> Probe:
        return self.caller.full_probe(self._graph_now(), max(nodes, FITTING_NODES))

    def _graph_now(self) -> GraphSource:
        return self._source.current if isinstance(self._source, GraphStore) else self._source

    def _with_exact_rows(
        self, x: Mapping[str, Tensor], ids_of: Callable[[str], np.ndarray]
    ) -> dict[str, Tensor]:
        source = self._graph_now()
        device = x[self.schema.seed_type].device
        exact = {name: source.given_rows(name)(ids_of(name)) for name in self.caller.exact_types}
        return {**x, **{name: rows.to(device) for name, rows in exact.items()}}


class SubgraphPlan(Plan):
    """Runs the module as it is, on each batch's subgraph."""

    def __init__(
        self,
        imported: Imported,
        fanouts: tuple[int, ...],
        drops_edges: bool,
        obstacle: str | None,
        is_local: bool = True,
    ) -> None:
        """A module that is not local has this plan only if the user's fan-outs drop edges."""
        super().__init__(imported, fanouts, obstacle)
        caller = imported.caller
        self.drops_edges = drops_edges
        self.is_local = is_local
        # Otherwise the subgraph has one more hop, in which the module counts the degrees itself.
        needs_degrees = drops_edges or not obstacle
        self._runner = SubgraphRunner.of(
            caller,
            spare_edges="if few" if is_local else _spare_edges(caller, imported.source),
            weighs_by_degree=needs_degrees and any(map(counts_degrees, caller.module.modules())),
        ).with_caller(caller.converted())

    def run(
        self,
        seeds: np.ndarray,
        nodes: Mapping[str, Tensor],
        x: Mapping[str, Tensor],
        edge_index: Mapping[Relation, Tensor],
        subgraph: Subgraph | None,
    ) -> Tensor:
        """Takes a batch as `NeighborLoader` gives it. A GPU's sampler has no `subgraph`."""
        if self.reads_exact_rows:
            x = self._with_exact_rows(x, lambda name: nodes[name].cpu().numpy())
        return self._runner.run(seeds, x, edge_index, subgraph)

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        device = features[seed_type].device
        nodes = {name: torch.from_numpy(ids) for name, ids in subgraph.nodes.items()}
        edges = {r: torch.from_numpy(e.edge_index()).to(device) for r, e in subgraph.edges.items()}
        return self.run(subgraph.seeds(seed_type), nodes, features, edges, subgraph)

    @property
    def reads_exact_rows(self) -> bool:
        return bool(self.caller.exact_types)

    def weighs_by_degree(self) -> bool:
        return self._runner.weighs_by_degree

    def reads_whole_tables(self) -> bool:
        return self.reads_exact_rows or not all(key.is_of_edges for key in self.attributes)

    def notices_lack_of(self, relation: Relation) -> bool:
        if not self.is_local:
            return False  # such a module sees each subgraph as it is
        runner = SubgraphRunner.of(_with_filled(self.caller.converted(), {relation}))
        return runner.notices_lack_of(relation, self._graph_now())

    def on_grown(self, version: GraphVersion) -> "SubgraphPlan":
        plan = copy.copy(self)
        plan._source = version
        plan.caller = _on_grown(self.caller, version)
        plan._runner = self._runner._replace(caller=_on_grown(self._runner.caller, version))
        return plan

    def as_oracle(self, source: GraphSource) -> "SubgraphPlan":
        caller = _in_float64(self.caller, source)
        oracle = self._calling(caller.converted())
        oracle.caller = caller
        oracle._source = source
        return oracle

    def whole_graph_output(
        self, source: GraphSource, features: Mapping[str, RowReader]
    ) -> Tensor | None:
        if not self.drops_edges:
            with suppress(TooLargeError):
                whole = WholeGraph(source, _VERIFYING, self.caller.attributes)
                return whole.output(self.caller.converted(), features)
        return None

    def outputs_as_of(self, source: GraphSource, features: Mapping[str, RowReader]) -> AsOf | None:
        if self.whole_graph_output(source, features) is None:
            return None
        whole = WholeGraph(source, _VERIFYING, self.caller.attributes)
        return partial(whole.outputs_as_of, self.caller, whole.rows(features))

    def _calling(self, caller: Caller) -> "SubgraphPlan":
        plan = copy.copy(self)
        plan._runner = self._runner.with_caller(caller)
        return plan


class NetworkPlan(SubgraphPlan):
    """Has a description of the module's layers, from which any backend can be built."""

    def __init__(
        self, imported: Imported, fanouts: tuple[int, ...], drops_edges: bool, network: Network
    ) -> None:
        self._network = network.map(Tensor.float)
        super().__init__(imported, fanouts, drops_edges, obstacle=None)
        self._categories = categories_of(network, self.schema.seed_type)
        self.reads_categories = any(key.name == X for key, _ in self._categories)
        self._categories |= types_of(network, self.schema.seed_type)
        self.replaces_module = _needs_whole_degrees(self.caller, self.operations())
        """Is true if the module would count degrees on a subgraph, which lacks edges."""
        has_other_types = len(self.schema.widths) > 1  # their plans may have no description
        if not has_other_types:
            self.exact_types = ()

    @property
    def reads_exact_rows(self) -> bool:
        """The description was confirmed in fp32."""
        return False

    def as_network(self) -> Network:
        return self._network

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        if not self.replaces_module:
            return super().forward(subgraph, features, seed_type)
        network = self._network.map(lambda weights: weights.to(features[seed_type]))
        return run_on_subgraph(network, subgraph, features, seed_type)

    def weighs_by_degree(self) -> bool:
        return super().weighs_by_degree() or self.replaces_module

    def require_rows(self, node_type: str, rows: np.ndarray) -> None:
        if self.reads_categories:
            self._require_categories(Attribute(node_type, X), rows)
        super().require_rows(node_type, rows)

    def require_additions(self, additions: Additions) -> None:
        super().require_additions(additions)
        for attribute, rows in additions.attributes.items():
            self._require_categories(attribute, rows)

    def require_to_run(
        self, rows: Mapping[str, np.ndarray], attributes: Mapping[Attribute, np.ndarray]
    ) -> None:
        """The description has every category, but for those that only other types' outputs read."""
        if len(self.schema.widths) > 1:
            super().require_to_run(rows, attributes)

    def _require_categories(self, attribute: Attribute, rows: np.ndarray) -> None:
        if fault := category_fault(self._categories, attribute, rows):
            raise InputError(fault)


class WholeGraphPlan(Plan):
    """Runs the module on the whole graph, and takes only the seeds from a subgraph."""

    plan = WHOLE_GRAPH
    is_local = False

    def __init__(self, imported: Imported, whole: WholeGraph, obstacle: str | None) -> None:
        super().__init__(imported, (EVERY_EDGE,), obstacle)
        self.plan_reason = whole.reason
        self._whole = whole
        self._own_caller = self.caller.converted()
        rows = whole.readers_of(imported.source)
        whole.require_order_not_to_matter(self.caller.converted(), rows)
        self.first_output = whole.output(self.caller.converted(), rows)
        """The pass that showed that the whole graph fits gave this, for every node."""

    def run(self, x: Mapping[str, Tensor], seeds: np.ndarray, times: np.ndarray | None) -> Tensor:
        """Returns the seeds' outputs, from all the features."""
        counts = self._whole.node_counts
        rows = self._with_exact_rows(x, lambda name: np.arange(counts[name]))
        if times is None:
            return self._own_caller(self._whole.with_rows(rows))[seeds]
        return self._whole.outputs_as_of(self._own_caller, rows, seeds, times)

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        seeds = subgraph.seeds(seed_type)
        times = subgraph.moments_of(seed_type)[: len(seeds)] if subgraph.groups else None
        return self.run(self._every_row(features[seed_type].device), seeds, times)

    def on_seeds(
        self,
        version: GraphVersion,
        sampler: NeighbourSampler,
        ids: np.ndarray,
        calls: np.ndarray | None = None,
        times: np.ndarray | None = None,
    ) -> Tensor:
        return self.run(self._every_row(CPU), ids, times)

    def weighs_by_degree(self) -> bool:
        return False

    def reads_whole_tables(self) -> bool:
        return True

    def on_grown(self, version: GraphVersion) -> "WholeGraphPlan":
        assert version.additions
        # It gets a copy of the module, which may keep something of the graph that it sees.
        caller = _on_grown(self.caller, version)
        plan = self._calling(caller.converted())
        plan.caller = caller
        plan._source = version
        plan._whole = self._whole.grown(version.additions)
        return plan

    @cached_property
    def may_not_fit_changes(self) -> bool:
        """It may have a row for each node or edge, or need the edges in some order."""
        source = self._graph_now()
        nodes = source.node_counts.values()
        counts = {*nodes, *(len(edges.sources) for edges in source.graph.adjacency.values())}
        named = [*self.module.named_parameters(), *self.module.named_buffers()]
        followed = {key.name for key in self.caller.own_tables}
        sizes = {size for name, each in named if name not in followed for size in each.shape}
        if sizes & counts or max(sizes, default=0) > max(nodes):
            return True
        probe = super()._graph_for_trials(0)
        backwards = {r: torch.arange(e.shape[1]).flip(0) for r, e in probe.edge_index.items()}
        return not runs_on(self.caller, probe.with_edges(backwards))

    def _graph_for_trials(self, nodes: int) -> Probe:
        if self.may_not_fit_changes:
            return self._whole.with_rows(self._every_row(CPU))
        return super()._graph_for_trials(nodes)

    def as_oracle(self, source: GraphSource) -> "WholeGraphPlan":
        """The module's own pass is the definition, so there is nothing more exact."""
        return self

    def whole_graph_output(self, source: GraphSource, features: Mapping[str, RowReader]) -> Tensor:
        return self._whole.output(self.caller.converted(), features)

    def outputs_as_of(self, source: GraphSource, features: Mapping[str, RowReader]) -> AsOf:
        return partial(self._whole.outputs_as_of, self.caller, self._whole.rows(features))

    def _every_row(self, device: torch.device | str) -> dict[str, Tensor]:
        rows = self._whole.rows(self._whole.readers_of(self._graph_now()))
        return {name: each.to(device) for name, each in rows.items()}

    def _calling(self, caller: Caller) -> "WholeGraphPlan":
        plan = copy.copy(self)
        plan._own_caller = caller
        return plan


def _exact_types(caller: Caller, source: GraphSource) -> list[str]:
    """Converted rows are lost. The importer refuses a plan that would need them."""
    return [] if source.is_converted else caller.exact_types


def _unless_fp32(dtype: torch.dtype) -> torch.dtype | None:
    return None if dtype == torch.float32 else dtype


def _on_grown(caller: Caller, version: GraphVersion) -> Caller:
    assert version.additions
    return _with_filled(caller, version.additions.parts)


def _with_filled(caller: Caller, parts: set[Owner]) -> Caller:
    still_empty = caller.form.empty_parts - parts
    return caller._replace(form=caller.form._replace(empty_parts=still_empty))


def _needs_whole_degrees(caller: Caller, operations: set[str]) -> bool:
    """`SubgraphRunner` can give them only to a `GCNConv` on an edge index without weights."""
    has_others = any(type(layer) in NORMALISING for layer in caller.module.modules())
    is_plain = not (has_others or caller.signature.takes_matrix or "edge_weights" in operations)
    return "normalised" in operations and not is_plain


def _spare_edges(caller: Caller, source: GraphSource) -> SpareEdges:
    """A module that is not local would notice spare nodes, so it gets them only if it must."""
    probe = caller.probe(source, _PROBE_NODES)
    edgeless = probe.with_edges(dict.fromkeys(probe.edge_index, slice(0)))
    try:
        for each in (probe.with_last_node_isolated(), edgeless):
            caller.converted().on(each)
    except ModuleError:
        return "always"
    return "if it fails"


@torch.no_grad()
def _in_float64(caller: Caller, source: GraphSource) -> Caller:
    """A module that casts its rows to fp32 itself has to stay in fp32."""
    probe = caller.probe(source, _PROBE_NODES)
    try:
        wide = caller.converted(CPU, torch.float64)
        wide.converted().on(probe)
    except ModuleError:
        return caller
    return wide
