"""Presents a user's module as a model, with a description if its layers were recognised."""

import copy
import hashlib
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import FeatureTable, RowReader, array_reader, with_new_rows
from rgat_bench.graph.topology import Attribute
from rgat_bench.host.devices import CPU
from rgat_bench.importing.calling import Caller
from rgat_bench.importing.categories import X, categories_of, category_fault
from rgat_bench.importing.fitting import Wishes, fit_module
from rgat_bench.importing.loading import weights_digest
from rgat_bench.importing.own_pass import own_output
from rgat_bench.importing.planning import plan_for
from rgat_bench.importing.propagations import NORMALISING
from rgat_bench.importing.running import (
    ModuleRunner,
    SpareEdges,
    TooLargeError,
    WholeGraph,
    counts_degrees,
)
from rgat_bench.models.base import Model, Shape
from rgat_bench.network.description import Network
from rgat_bench.network.interpreter import run_on_subgraph
from rgat_bench.sampling.subgraph import Subgraph

_PROBE_NODES = 7


class ImportedModule(Model):
    @torch.no_grad()
    def __init__(
        self,
        module: nn.Module,
        dataset: Dataset,
        fanouts: tuple[int, ...] | None,
        wishes: Wishes,
    ) -> None:
        """Takes a copy that `load_module` made. Without fan-outs, it keeps every edge."""
        schema, fit = dataset.schema, fit_module(module, dataset, wishes)
        caller, graph = fit.caller, fit.caller.graph_in(dataset)
        plan = plan_for(fit, dataset, graph, fanouts)
        shape = Shape(schema.widths[schema.seed_type], fit.outputs, 0, 0, len(plan.fanouts))
        super().__init__(schema, shape)
        self.module, self.fanouts, self.drops_edges = caller.module, plan.fanouts, plan.drops_edges
        self.obstacle, self.weights_digest = plan.obstacle, _digest(caller, wishes)
        self.attributes, self.wishes = (
            graph.attributes,
            wishes._replace(output_place=caller.output_place),
        )
        self.depends_only_on_reach, self.whole_graph_reason = (
            not plan.not_local,
            plan.whole_graph_reason,
        )
        layers = list(caller.module.modules())
        kinds = (type(layer).__name__ for layer in layers if isinstance(layer, MessagePassing))
        self.convolution_names = tuple(dict.fromkeys(kinds))
        self._network = plan.network.map(Tensor.float) if plan.network else None
        self._categories = categories_of(plan.network, schema.seed_type) if plan.network else {}
        self.reads_categories = any(key.name == X for key, _ in self._categories)
        self.runs_its_network = bool(plan.network) and _needs_whole_degrees(
            caller, self.operations()
        )
        """Stands in for a module that would count degrees on a subgraph, which lacks edges."""
        self.widest_row = plan.widest_row
        self._runner = ModuleRunner.of(
            caller,
            # A network is exact in fp32.
            exact_rows={} if plan.network else _exact_rows(caller, dataset),
            spare_edges=_spare_edges(caller, dataset) if plan.not_local else "if few",
            weighs_by_degree=bool(plan.network or plan.drops_edges)
            and any(map(counts_degrees, layers)),
        )
        self._own_runner = self.as_it_is(CPU, torch.float32)
        self._whole_graph_caller = caller
        self._features: dict[str, RowReader] = {}
        self._node_counts, self._own_rows = dataset.node_counts, dict[str, np.ndarray]()
        self.whole: WholeGraph | None = None
        self.first_output: Tensor | None = None
        """The pass that showed that the whole graph fits gave this, for every node."""
        if self.whole_graph_reason:
            self.whole = WholeGraph(dataset, self.whole_graph_reason, caller.attributes)
            self.whole.require_order_not_to_matter(caller.converted())
            self.first_output = _on_whole_graph(self.whole, caller)

    def weighs_by_degree(self) -> bool:
        return self._runner.weighs_by_degree or self.runs_its_network

    def reads_whole_tables(self) -> bool:
        return bool(
            self.whole
            or self._runner.exact_rows
            or not all(key.is_of_edges for key in self.attributes)
        )

    def use_features(self, features: Mapping[str, FeatureTable]) -> None:
        if self.whole:
            self._features |= {name: table.reader() for name, table in features.items()}

    def exact_reader(self, node_type: str) -> RowReader | None:
        return self._runner.exact_rows.get(node_type)

    def require_rows(self, node_type: str, rows: np.ndarray) -> None:
        kind = self._runner.caller.examples[node_type].dtype
        if fault := category_fault(self._categories, Attribute(node_type, X), rows):
            raise InputError(fault)
        if not kind.is_floating_point:
            given = torch.tensor(rows)
            if not torch.equal(given.to(kind).double(), given.double()):
                name = str(kind).removeprefix("torch.")
                raise InputError(
                    f"the model takes {node_type}'s features in {name}, and these are not"
                )

    def require_additions(self, additions: Additions) -> None:
        super().require_additions(additions)
        for attribute, rows in additions.attributes.items():
            if fault := category_fault(self._categories, attribute, rows):
                raise InputError(fault)

    def on_grown(self, additions: Additions) -> "ImportedModule":
        def grown(readers: Mapping[str, RowReader]) -> dict[str, RowReader]:
            return dict(readers) | {
                name: with_new_rows(readers[name], self._node_counts[name], rows)
                for name, rows in additions.rows.items()
                if name in readers
            }

        model, runner = copy.copy(self), self._own_runner
        form = runner.caller.form._replace(
            empty_parts=runner.caller.form.empty_parts - additions.parts
        )
        caller = runner.caller._replace(form=form)
        model._own_runner = runner._replace(caller=caller, exact_rows=grown(runner.exact_rows))
        if self.whole:
            # A copy of the module, since one that is not local may keep something of the graph.
            model._own_runner = model._own_runner._replace(caller=caller.converted())
            model._features, model.whole = grown(self._features), self.whole.grown(additions)
        return model

    def replace_rows(self, node_type: str, ids: np.ndarray, rows: np.ndarray) -> None:
        readers = self._runner.exact_rows  # every runner shares this dict
        if node_type not in readers:
            return
        if node_type not in self._own_rows:
            self._own_rows[node_type] = readers[node_type](
                np.arange(self._node_counts[node_type])
            ).numpy()
            readers[node_type] = array_reader(self._own_rows[node_type])
        self._own_rows[node_type][ids] = rows

    def as_network(self) -> Network:
        if not self._network:
            raise InputError(f"the model has no description, because {self.obstacle}")
        return self._network

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        """A module that needs the whole graph takes only the seeds from the subgraph."""
        if self.runs_its_network:
            network = self.as_network().map(lambda weights: weights.to(features[seed_type]))
            return run_on_subgraph(network, subgraph, features, seed_type)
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

    def own_caller(self) -> Caller:
        """Returns the user's module with none of its layers replaced."""
        return self._runner.caller

    def as_it_is(self, device: str, dtype: torch.dtype) -> ModuleRunner:
        return self._runner.prepared(device, dtype)

    def as_oracle(self, dataset: Dataset) -> "ImportedModule":
        """Is the user's module itself, unless only its description has the graph's degrees."""
        oracle, caller = copy.copy(self), _in_float64(self._runner.caller, dataset)
        oracle._whole_graph_caller = caller
        oracle._own_runner = self._runner._replace(caller=caller).prepared(CPU, torch.float32)
        return oracle

    def whole_graph_output(
        self, dataset: Dataset, features: Mapping[str, RowReader]
    ) -> Tensor | None:
        if self.whole:
            return _on_whole_graph(self.whole, self._runner.caller, features)
        if not self.drops_edges:
            with suppress(TooLargeError):
                whole = WholeGraph(dataset, "it is being verified", self._runner.caller.attributes)
                return _on_whole_graph(whole, self._whole_graph_caller, features)
        return None

    @torch.no_grad()
    def output_as_given(self, dataset: Dataset) -> Tensor | None:
        if self.drops_edges or (given := dataset.given_object()) is None:
            return None
        caller = self._runner.caller if self.whole else self._whole_graph_caller
        with suppress(TooLargeError):
            return own_output(caller, given, "it is being verified")
        return None


def _digest(caller: Caller, wishes: Wishes) -> str:
    """It is another model if it is called in another way, or with other attributes of nodes."""
    digest = weights_digest(caller.module)
    method = vars(caller.module).get("forward")
    read = [
        hashlib.sha256(np.ascontiguousarray(rows).reshape(-1).data).hexdigest()
        for key, rows in caller.attributes.items()
        if not (key.is_of_edges or key in caller.own_tables)
    ]
    choices = wishes.inputs, caller.output_place, getattr(method, "method", None), read
    return (
        hashlib.sha256(repr((digest, [c or None for c in choices])).encode()).hexdigest()
        if any(choices)
        else digest
    )


def _needs_whole_degrees(caller: Caller, operations: set[str]) -> bool:
    """`ModuleRunner` can give them only to a `GCNConv` on an edge index without weights."""
    has_others = any(type(layer) in NORMALISING for layer in caller.module.modules())
    is_plain = not (has_others or caller.signature.takes_matrix or "edge_weights" in operations)
    return "normalised" in operations and not is_plain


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


def _spare_edges(caller: Caller, dataset: Dataset) -> SpareEdges:
    """A module that is not local would notice spare nodes, so it gets them only if it must."""
    probe = caller.probe(dataset, _PROBE_NODES)
    edgeless = probe.with_edges(dict.fromkeys(probe.edge_index, slice(0)))
    with suppress(Exception):
        for each in (probe.with_last_node_isolated(), edgeless):
            caller.converted().on(each)
        return "if it fails"
    return "always"


@torch.no_grad()
def _in_float64(caller: Caller, dataset: Dataset) -> Caller:
    """A module that casts its rows to fp32 itself has to stay in fp32."""
    with suppress(Exception):
        (wide := caller.converted(CPU, torch.float64)).converted().on(
            caller.probe(dataset, _PROBE_NODES)
        )
        return wide
    return caller
