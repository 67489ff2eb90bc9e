"""Defines what every model has: its sizes, its training recipe and a description of its layers."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.features import RowReader
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import (
    ONLY_RELATION,
    ONLY_TYPE,
    Attribute,
    Relation,
    Schema,
    relation_labels,
)
from rgat_bench.graph.versions import GraphStore, GraphVersion
from rgat_bench.models.seeding import seeded
from rgat_bench.network.copies import COPY
from rgat_bench.network.description import ALL_OPERATIONS, IMPORTED_OPERATIONS, Network
from rgat_bench.network.interpreter import run_on_subgraph
from rgat_bench.network.planning import hops_needed
from rgat_bench.network.verifier import verify_network
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph


class Shape(NamedTuple):
    features: int
    """The width of the seed type's features. `Schema.widths` has every type's."""
    classes: int
    hidden: int
    heads: int
    layers: int


class Recipe(NamedTuple):
    """A model's default sizes and training. Each field is also a flag of `train`."""

    hidden: int
    fanouts: tuple[int, ...]
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.0
    heads: int | None = None
    """None for a model without attention."""

    def shape(self, schema: Schema, classes: int) -> Shape:
        features = schema.widths[schema.seed_type]
        return Shape(features, classes, self.hidden, self.heads or 1, len(self.fanouts))


_MAX_COPY_MATRIX = 4096  # a matrix that stands for a copy may have this many rows and columns
SUBGRAPH, WHOLE_GRAPH = "subgraph", "whole graph"
"""These are the values of `Model.plan`."""
AsOf = Callable[[np.ndarray, np.ndarray], Tensor]
"""Takes seeds and their moments, and gives their logits on the whole graph as it stood then."""


class Model(nn.Module, ABC):
    """A subclass makes its parameters in `__init__`, and describes its layers in `as_network`."""

    recipe: ClassVar[Recipe]
    dropout: ClassVar[float] = 0.0
    """The dropout rate between layers, in training."""
    needs_self_loops: ClassVar[bool] = False
    """Whether each relation within one node type needs a self-loop on every node."""
    obstacle: str | None = None
    """Says why a user's module has no description. Our own models always have one."""
    operations_read: Collection[str] = ALL_OPERATIONS
    """The backend that was given this model reads only these."""
    plan: ClassVar[str] = SUBGRAPH
    plan_reason: str | None = None
    """Names the layer for which a user's module runs on the whole graph."""
    is_local: bool = True
    """Is false if a seed's logits may depend on parts of a subgraph that it does not reach."""
    reads_seeds: bool = False
    """Is true for a module that is told of its seeds, each of which needs its own subgraph."""
    exact_types: Collection[str] = ()
    """The graph's store must keep these types' rows as they were given, beside their fp32 form."""
    attributes: Mapping[Attribute, np.ndarray] = {}
    """A user's module reads these beside the features. They become `Graph.attributes`."""
    fanouts: tuple[int, ...] = ()
    """A user's module is sampled with these."""
    reads_categories: bool = False
    """Says whether a column of the features numbers the rows of an embedding."""
    widest_row: int = 0
    """A user's module computes up to this many values for one node or edge."""
    convolution_names: tuple[str, ...] = ()
    weights_digest: str | None = None
    may_not_fit_changes = False
    """Says that only a pass over the changed graph can show whether it runs there."""
    """This and `convolution_names` identify a user's module, which may have no checkpoint."""

    def __init__(self, schema: Schema, shape: Shape) -> None:
        super().__init__()
        self.schema = schema
        self.shape = shape
        labels = relation_labels(schema.relations)
        self.relation_keys = {relation: module_key(label) for relation, label in labels.items()}

    @abstractmethod
    def as_network(self) -> Network:
        """Describes the layers with the parameters themselves, so that gradients reach them."""

    def frozen_network(self) -> Network:
        """Returns the description that a backend is built from, without gradients."""
        if obstacle := self.obstacle_for(self.operations_read):
            raise InputError(f"this backend cannot run the model: {obstacle}; give --backend pyg")
        network = self.as_network().map(Tensor.detach)
        return network if COPY in self.operations_read else network.with_matrices()

    @property
    def has_network(self) -> bool:
        """Says whether there is a description, and the backend reads all of its operations."""
        return not self.obstacle_for(self.operations_read)

    def obstacle_for(self, operations: Collection[str]) -> str | None:
        """Says why a backend that reads only these operations cannot run the description."""
        if self.obstacle:
            return self.obstacle
        if missing := sorted(self.operations() - set(operations)):
            return f"it has operations that the backend does not read ({', '.join(missing)})"
        copies = [] if COPY in operations else self.as_network().copies()
        if any(math.prod(each.shape) > _MAX_COPY_MATRIX**2 for each in copies):
            return f"it copies rows wider than {_MAX_COPY_MATRIX:,}, which needs the operation copy"
        return None

    def operations(self) -> set[str]:
        return self.as_network().operations(self.schema.seed_type, self.shape.layers)

    def for_backend(self, operations: Collection[str]) -> "Model":
        """Returns a model with the same weights, for a backend that reads these operations."""
        model = copy.copy(self)
        model.operations_read = operations
        return model

    def check_network(self) -> None:
        if not isinstance(network := self.as_network(), Network):
            raise InputError(f"{type(self).__name__}.as_network must return a Network")
        self.verify(network)
        if imported := sorted(self.operations() & IMPORTED_OPERATIONS):
            raise InputError(f"only a user's own module may have the operation {imported[0]}")
        if (hops := hops_needed(network, self.schema.seed_type)) > self.shape.layers:
            raise InputError(f"the model reads {hops} hops, and has {self.shape.layers} fan-outs")

    def verify(self, network: Network) -> Network:
        """Returns the model's description, or a rewriting of it, if that fits the graph."""
        verify_network(network, self.schema, self.attributes, self.shape.classes)
        return network

    def weighs_by_degree(self) -> bool:
        return "normalised" in self.operations()

    def reads_whole_tables(self) -> bool:
        """Says whether the model reads features itself, by the nodes' ids in the whole graph."""
        return False

    def following(self, store: GraphStore) -> "Model":
        """A model that reads more than its subgraph then reads the store's current version."""
        return self

    def for_type(self, node_type: str, source: GraphSource) -> Any:
        """Returns the plan for another node type, which only a user's module can have."""
        raise InputError(f"the model gives outputs only for {self.schema.seed_type}")

    def learned_rows(self) -> dict[str, str]:
        """Names the weights that have a row for each node of a type, by that type."""
        return {}

    def require_rows(self, node_type: str, rows: np.ndarray) -> None:
        """Refuses new features that the model would not read as they were given."""

    def require_additions(self, additions: Additions) -> None:
        for node_type, rows in additions.rows.items():
            self.require_rows(node_type, rows)

    def require_to_run(
        self, rows: Mapping[str, np.ndarray], attributes: Mapping[Attribute, np.ndarray]
    ) -> None:
        """Refuses values that are about to last, if later calls would fail on them."""

    def notices_lack_of(self, relation: Relation) -> bool:
        """Says whether its answers would be wrong once that relation had lost its last edge."""
        return False

    def on_grown(self, version: GraphVersion) -> "Model":
        """A model that reads more than its subgraph then reads this version, with its additions."""
        return self

    def as_oracle(self, source: GraphSource) -> "Model":
        """Returns a copy to verify against, in float64."""
        return copy.deepcopy(self).double()

    def whole_graph_output(
        self, source: GraphSource, features: Mapping[str, RowReader]
    ) -> Tensor | None:
        """Returns every node's logits, where a user's module defines them and memory allows."""
        return None

    def output_as_given(self, source: GraphSource) -> Tensor | None:
        """Is `whole_graph_output` on the user's own object, where there is one that it takes."""
        return None

    def outputs_as_of(self, source: GraphSource, features: Mapping[str, RowReader]) -> AsOf | None:
        """Is `whole_graph_output` for a graph that has times."""
        return None

    def on_seeds(
        self,
        version: GraphVersion,
        sampler: NeighbourSampler,
        ids: np.ndarray,
        calls: np.ndarray | None = None,
        times: np.ndarray | None = None,
    ) -> Tensor:
        """Samples and runs one batch in plain torch, on a version that may have additions."""
        if sampler.disjoint and not self.is_local and len(ids) > 1:  # the seeds would mix
            alone = zip(
                ids[:, None], [None] * len(ids) if times is None else times[:, None], strict=True
            )
            return torch.cat([self.on_seeds(version, sampler, one, None, at) for one, at in alone])
        subgraph = sampler.sample(ids, calls, times)
        rows = {name: version.feature_rows(name)(own) for name, own in subgraph.nodes.items()}
        return self(subgraph, rows, sampler.seed_type)

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        """Returns the seeds' logits, from the features of `subgraph.nodes`."""
        network = self.as_network()
        rate = self.dropout if self.training else 0.0
        return run_on_subgraph(network, subgraph, features, seed_type, dropout_rate=rate)

    def input_widths(self, layer: int) -> dict[str, int]:
        """Gives the features' widths for the first layer, and the hidden width for the others."""
        widths = self.schema.widths
        return dict.fromkeys(widths, self.shape.hidden) if layer else widths

    def saved_state(self) -> dict[str, Tensor]:
        return self.state_dict()


def module_key(name: str) -> str:
    """Makes any name a key of `nn.ModuleDict`, which refuses dots and names such as "to"."""
    is_reserved = not name or hasattr(nn.ModuleDict(), name)
    return f"{name}#" if is_reserved else name.replace(".", "#")


def random_model(kind: type[Model], schema: Schema, shape: Shape, seed: int) -> Model:
    with seeded(seed):
        model = kind(schema, shape).float()  # whatever torch's default type is
    model.check_network()
    return model.eval()


def example_model(kind: type[Model]) -> Model:
    """Builds the model for the smallest graph, so that it can be refused before data is read."""
    schema = Schema({ONLY_TYPE: 1}, (ONLY_RELATION,), ONLY_TYPE)
    return random_model(kind, schema, kind.recipe.shape(schema, classes=2), 0)
