"""Presents a user's module as a model, with its stages if they could be recognised."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from rgat_bench.devices import CPU
from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import FeatureTable, RowReader
from rgat_bench.models.base import Model, Shape
from rgat_bench.models.layers import Network, map_tensors
from rgat_bench.models.modules.calling import Caller
from rgat_bench.models.modules.fitting import fit_module
from rgat_bench.models.modules.loading import weights_digest
from rgat_bench.models.modules.planning import plan_for
from rgat_bench.models.modules.probes import Probe
from rgat_bench.models.modules.running import ModuleRunner, counts_degrees
from rgat_bench.models.modules.whole import TooLargeError, WholeGraph
from rgat_bench.models.stages import Stage, hops_needed, network_of
from rgat_bench.sampling.subgraph import Subgraph

_PROBE_NODES = 7


class AdoptedModule(Model):
    @torch.no_grad()
    def __init__(
        self, module: nn.Module, dataset: Dataset, fanouts: tuple[int, ...] | None
    ) -> None:
        """Takes a copy that `load_module` made. Without fan-outs, it keeps every edge."""
        schema, fit = dataset.schema, fit_module(module, dataset)
        caller, plan = fit.caller, plan_for(fit, dataset, fanouts)
        shape = Shape(schema.widths[schema.seed_type], fit.outputs, 0, 0, len(plan.fanouts))
        super().__init__(schema, shape)
        self.module, self.fanouts, self.drops_edges = caller.module, plan.fanouts, plan.drops_edges
        self.obstacle, self.weights_digest = plan.obstacle, weights_digest(caller.module)
        self.depends_only_on_reach, self.whole_graph_reason = (
            not plan.not_local,
            plan.whole_graph_reason,
        )
        layers = list(caller.module.modules())
        kinds = (type(layer).__name__ for layer in layers if isinstance(layer, MessagePassing))
        self.convolution_names = tuple(dict.fromkeys(kinds))
        self._stages = map_tensors(plan.stages, Tensor.float)
        is_one_layer_a_hop = plan.stages and hops_needed(plan.stages) == len(plan.fanouts)
        self._network = network_of(self._stages, schema) if is_one_layer_a_hop else None
        self._runner = ModuleRunner(
            caller,
            {}
            if plan.stages
            else _exact_rows(caller, dataset),  # stages have shown that fp32 serves
            spare_edges=_spare_edges(caller, dataset) if plan.not_local else "if empty",
            weighs_by_degree=bool(plan.stages or plan.drops_edges)
            and any(map(counts_degrees, layers)),
        )
        self._own_runner = self.as_it_is(CPU, torch.float32)
        self._is_oracle = False
        self._features: Mapping[str, RowReader] = {}
        self.whole: WholeGraph | None = None
        self.first_output: Tensor | None = None
        """The pass that showed that the whole graph fits gave this, for every node."""
        if self.whole_graph_reason:
            self.whole = WholeGraph(dataset, self.whole_graph_reason)
            self.whole.require_order_not_to_matter(caller.converted())
            self.first_output = _on_whole_graph(self.whole, caller)

    @property
    def has_network(self) -> bool:
        return self._network is not None

    def weighs_by_degree(self) -> bool:
        return self._runner.weighs_by_degree

    def reads_whole_tables(self) -> bool:
        return bool(self.whole or self._runner.exact_rows)

    def use_features(self, features: Mapping[str, FeatureTable]) -> None:
        if self.whole:
            self._features = {name: table.reader() for name, table in features.items()}

    def stages(self) -> list[Stage]:
        if self.obstacle:
            raise InputError(f"the fused kernels cannot run the model: {self.obstacle}")
        return self._stages

    def as_network(self) -> Network:
        if not self._network:
            raise InputError(
                "this backend runs only plain layers, one for each hop; give --backend fused or pyg"
            )
        return self._network

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        """A module that needs the whole graph takes only the seeds from the subgraph."""
        runner, seeds, device = (
            self._own_runner,
            subgraph.seeds(seed_type),
            features[seed_type].device,
        )
        if self.whole:
            rows = {name: each.to(device) for name, each in self.whole.rows(self._features).items()}
            return runner.on_whole_graph(self.whole, rows)[seeds]
        nodes = {name: torch.from_numpy(ids) for name, ids in subgraph.nodes.items()}
        edges = {r: torch.from_numpy(e.edge_index()).to(device) for r, e in subgraph.edges.items()}
        return runner.on_subgraph(seeds, nodes, features, edges, subgraph)

    def as_it_is(self, device: str, dtype: torch.dtype) -> ModuleRunner:
        return self._runner.prepared(device, dtype)

    def as_oracle(self, dataset: Dataset) -> "AdoptedModule":
        """Is the user's module itself, never our description of it."""
        oracle, caller = copy.copy(self), _in_float64(self._runner.caller, dataset)
        oracle._is_oracle = True
        oracle._own_runner = self._runner._replace(caller=caller).prepared(CPU, torch.float32)
        return oracle

    def whole_graph_output(
        self, dataset: Dataset, features: Mapping[str, RowReader]
    ) -> Tensor | None:
        if self.whole:
            return _on_whole_graph(self.whole, self._runner.caller, features)
        if not self.drops_edges:
            with suppress(TooLargeError):
                whole = WholeGraph(dataset, "it is being verified")
                caller = self._runner.caller
                caller = _in_float64(caller, dataset) if self._is_oracle else caller
                return _on_whole_graph(whole, caller, features)
        return None


def _exact_rows(caller: Caller, dataset: Dataset) -> dict[str, RowReader]:
    if caller.exact_types and dataset.is_converted:
        node_type = caller.exact_types[0]
        kind = str(caller.examples[node_type].dtype).removeprefix("torch.")
        raise InputError(
            f"the model takes {node_type}'s features in {kind}, and {dataset.feature_dtype} would "
            "round them; leave out --feature-dtype"
        )
    return {name: dataset.given_rows(name, lasting=True) for name in caller.exact_types}


@torch.no_grad()
def _on_whole_graph(
    whole: WholeGraph, caller: Caller, features: Mapping[str, RowReader] | None = None
) -> Tensor:
    try:
        return whole.output(caller.converted(), features=features)
    except InputError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"the model fails on the whole graph, with {type(error).__name__}: {cause}"
        ) from error


def _spare_edges(caller: Caller, dataset: Dataset) -> Literal["never", "always"]:
    """A module that is not local would notice spare nodes, so it gets them only if it must."""
    probe = Probe.with_rows_of(dataset, _PROBE_NODES)
    edgeless = Probe(probe.x, {relation: e[:, :0] for relation, e in probe.edge_index.items()})
    with suppress(Exception):
        for each in (probe.with_last_node_isolated(), edgeless):
            caller.converted().on(each)
        return "never"
    return "always"


@torch.no_grad()
def _in_float64(caller: Caller, dataset: Dataset) -> Caller:
    """A module that casts its rows to fp32 itself has to stay in fp32."""
    with suppress(Exception):
        (wide := caller.converted(CPU, torch.float64)).converted().on(
            Probe.with_rows_of(dataset, _PROBE_NODES)
        )
        return wide
    return caller
