"""A graph with its features and attributes, as a model reads it. It has no labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from rgat_bench.graph.clock import Clock
from rgat_bench.graph.features import FeatureTable, RowReader, dtype_name
from rgat_bench.graph.topology import Attribute, Graph, Owner, Relation, Schema

EDGE_DATA = ("edge_attr", "edge_weight", "edge_type")
MATRIX = "adj_t"
"""PyG's name for the sparse matrix of a graph. Its values are an attribute of this name."""
MatrixForm = Literal["csr", "csc", "coo", "SparseTensor", "other edges"]
"""The last is for a matrix beside an edge index, if it is dense or does not have the same edges."""
_SPOT_CHECKS = 256


@dataclass(frozen=True, kw_only=True)
class GraphForm:
    """Says how the user's graph was laid out, so that their module can be given it alike."""

    featureless: frozenset[str] = frozenset()
    """These node types came without features, and each of their nodes has one constant instead."""
    zero_width_types: frozenset[str] = frozenset()
    """These of them came with an `x` of no columns, which a user's module still gets."""
    flat_types: frozenset[str] = frozenset()
    """The user gave these types' features as one number for each node, and not as rows."""
    other_names: frozenset[str] = frozenset()
    """The user's graph also has values of these names, which no module is given."""
    matrix_form: MatrixForm | None = None
    """The user gave the edges as a sparse `adj_t` of this form."""
    has_edge_index: bool = True
    sparse_layouts: Mapping[str, torch.layout] = field(default_factory=dict)
    """The user gave these types' features as sparse matrices."""
    wide_features: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """These sparse features are too large to make dense, so their types count as `featureless`.

    Only a user's module reads them, on the whole graph.
    """
    outline: Any = None
    """The user's `Data` or `HeteroData` with its keys alone, which shows the order of all."""


class GraphSource:
    """A dataset is one of these, and so is each version of the graph that an engine serves."""

    schema: Schema
    graph: Graph
    features: dict[str, FeatureTable]
    form: GraphForm = GraphForm()
    attributes: Mapping[Attribute, np.ndarray] = {}
    """A module may take these beside the features. Edges are in the order of `given_edges`."""
    has_self_loops: bool
    """Whether each relation within one node type was given exactly one loop for each node."""
    is_igbh: bool = False
    """Is true for IGBH and the generated graphs, whose rows are converted with no calibration."""
    is_converted: bool = False
    """Says whether `features` are in a narrower number format than the user gave."""
    clock: Clock | None = None
    """Is set if seeds see the graph as it stood at their times."""
    has_changed: bool = False
    """Says whether nodes or edges have been added or removed since the graph was opened."""
    kept_places: Mapping[Relation, np.ndarray] = {}
    """A shared store may know each stored edge's place in the user's edge index."""

    @property
    def feature_dtype(self) -> str:
        return dtype_name(self.features[self.schema.seed_type].rows.dtype)

    @property
    def node_counts(self) -> dict[str, int]:
        return self.graph.node_counts

    @property
    def empty_parts(self) -> frozenset[str | Relation]:
        """Names the types that have no nodes, and the relations that have no edges."""
        if self.is_igbh:  # it has none, and its graph is slow to prepare
            return frozenset()
        relations = (r for r, edges in self.graph.adjacency.items() if not len(edges.sources))
        return frozenset([*(t for t, count in self.node_counts.items() if not count), *relations])

    def given_rows(self, node_type: str, lasting: bool = False) -> RowReader:
        """Reads features as the user gave them, as far as they are still known.

        A `lasting` reader will be used for answers, and not only while opening.
        """
        return self.features[node_type].reader()

    def example_rows(self, node_type: str, count: int = 1) -> torch.Tensor:
        """Returns evenly spaced rows as they were given, or zeros for a type without nodes."""
        ids = evenly_spaced(self.node_counts[node_type], count)
        rows = self.given_rows(node_type)(np.resize(ids, count) if len(ids) else ids)
        return rows if len(ids) else rows.new_zeros(count, rows.shape[1])

    def witnesses(self) -> dict[str, tuple[np.ndarray, torch.Tensor]]:
        """Returns some nodes and their rows as given, if `given_rows` has only converted ones."""
        return {}

    def given_edges(self) -> dict[Relation, np.ndarray] | None:
        """Returns new edge indices in the user's order, or None if that order is lost."""
        return None

    def given_times(self) -> dict[Owner, np.ndarray]:
        """Returns the moments of the nodes or the edges that have the clock's attribute."""
        if not (clock := self.clock):
            return {}
        return {
            o: clock.stored(self.attributes[Attribute(o, clock.attribute)]) for o in clock.owners
        }

    def stored_attribute(self, attribute: Attribute) -> np.ndarray:
        """Returns one of `attributes` for `graph`. Nothing that the user does will change it."""
        return self.attributes[attribute]

    def given_object(self) -> Any:
        """Returns the user's own `Data` or `HeteroData`, if the graph came as one."""
        return None


def evenly_spaced(count: int, wanted: int = _SPOT_CHECKS) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, wanted), dtype=np.int64)
