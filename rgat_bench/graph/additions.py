"""Checks the nodes and edges that one call adds, and grows a graph by them without copying it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import as_array, check_range
from rgat_bench.graph.patches import patch_for
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import (
    MAX_NODES,
    Attribute,
    Graph,
    Relation,
    damaged_edges,
    edge_keys,
)
from rgat_bench.host.compiled import kept_kernel


class Additions(NamedTuple):
    """New nodes are numbered after those of their type that exist."""

    rows: dict[str, np.ndarray]
    edges: dict[Relation, np.ndarray]
    """Each is a contiguous int64 [2, edges], with sources above targets."""
    node_counts: dict[str, int]
    """These include the new nodes."""
    attributes: dict[Attribute, np.ndarray]
    """Has rows for the new nodes and edges, of each attribute that the model reads."""

    @property
    def parts(self) -> set[str | Relation]:
        """Names the types that gain nodes, and the relations that gain edges."""
        types = (name for name, rows in self.rows.items() if len(rows))
        return {*types, *(relation for relation, edges in self.edges.items() if edges.size)}

    def applied_to(self, graph: Graph) -> Graph:
        patches = {}
        for relation, edges in self.edges.items():
            try:
                patches[relation] = patch_for(*graph.adjacency[relation], edges.ravel())
            except IndexError:
                raise damaged_edges(relation) from None
        added = {
            attribute: self._for_patch(graph, attribute.owner, attribute)
            if isinstance(attribute.owner, Relation)
            else rows
            for attribute, rows in self.attributes.items()
        }
        return Graph(self.node_counts, graph.adjacency, patches, graph.attributes, added)

    def _for_patch(self, graph: Graph, relation: Relation, attribute: Attribute) -> np.ndarray:
        """Merges the new edges' rows with those of their targets' stored edges, as a patch does."""
        offsets, sources = graph.adjacency[relation]
        new = self.edges[relation]
        targets = np.unique(new[1][new[1] < len(offsets) - 1])
        degrees = offsets[targets + 1] - offsets[targets]
        places = np.arange(degrees.sum()) + (offsets[targets + 1] - degrees.cumsum()).repeat(
            degrees
        )
        keys = np.append(edge_keys(sources[places], targets.repeat(degrees)), edge_keys(*new))
        rows = np.concatenate([graph.attributes[attribute][places], self.attributes[attribute]])
        return rows[keys.argsort(kind="stable")]


class GraphShape:
    """Holds what is needed to check rows and edges against a dataset."""

    def __init__(
        self,
        dataset: GraphSource,
        attributes: Mapping[Attribute, np.ndarray],
        learned_rows: Mapping[str, str] = {},
    ) -> None:
        """The model reads these `attributes`, of which `learned_rows` are its own weights."""
        self._learned_rows = learned_rows
        self.attributes = attributes
        self._flat_types = dataset.form.flat_types
        self._wide_types = set(dataset.form.wide_features)
        self.node_counts = dict(dataset.node_counts)
        self.schema = dataset.schema
        self.featureless = dataset.form.featureless
        self._has_self_loops = dataset.has_self_loops
        # This compiles now, since Ctrl-C during a call could leave Numba's lock held.
        _are_within(np.empty((2, 0), np.int64), 0, 0)

    def require_type(self, node_type: str) -> None:
        if node_type not in self.node_counts:
            known = ", ".join(self.node_counts)
            raise InputError(f"the graph has no node type {node_type!r}, only {known}")

    def rows_of(self, node_type: str, given: Any, where: str) -> np.ndarray:
        """A type without features takes a number of nodes, or rows with no columns."""
        self.require_type(node_type)
        if node_type in self._wide_types:
            raise InputError(
                f"{node_type} has wide sparse features, which cannot be changed or added to; open "
                "another Predictor on the new graph"
            )
        rows = _array_of(given, where)
        width = self.schema.widths[node_type]
        if node_type in self.featureless:
            is_count = rows.shape == () and rows.dtype.kind in "iu" and rows >= 0
            if not (is_count or (rows.ndim == 2 and not rows.shape[1])):
                raise InputError(f"{node_type} has no features, so {where} is a number of nodes")
            return np.broadcast_to(np.float32(1), (int(rows) if is_count else len(rows), 1))
        if rows.ndim == 1 and node_type in self._flat_types:
            rows = rows[:, None]
        if rows.ndim != 2 or rows.shape[1] != width or rows.dtype.kind not in "biuf":
            raise InputError(
                f"{where} must be rows of {width:,} features for the type {node_type}, not "
                f"{rows.dtype} {list(rows.shape)}"
            )
        return rows

    def additions(
        self, new_nodes: Any, new_edges: Any, node_type: str, new_attributes: Any = None
    ) -> Additions:
        """Rows that are not in a dict are of this node type."""
        rows = {}
        edges = {}
        counts = self.node_counts.copy()
        for name, given in by_type(new_nodes, node_type).items():
            rows[name] = self.rows_of(name, given, "new_nodes")
            counts[name] += len(rows[name])
            if counts[name] > MAX_NODES:
                raise InputError(f"a type may have at most {MAX_NODES:,} nodes")
        for relation, given in self.by_relation(new_edges):
            edges[relation] = _checked_edges(relation, given, counts)
        if self._has_self_loops:
            for relation in (r for r in self.schema.relations if r.source == r.target):
                new = np.arange(self.node_counts[relation.target], counts[relation.target])
                given = edges.get(relation, np.empty((2, 0), np.int64))
                kept = np.hstack([given[:, given[0] != given[1]], [new, new]])
                edges[relation] = np.ascontiguousarray(kept)
        attributes = {}
        if self.attributes or new_attributes:
            lengths: dict[Any, int] = {
                **{t: len(r) for t, r in rows.items()},
                **{r: e.shape[1] for r, e in edges.items()},
            }
            attributes = self._attribute_rows(new_attributes or {}, lengths)
        return Additions(rows, edges, counts, attributes)

    def _attribute_rows(self, given: Any, lengths: dict[Any, int]) -> dict[Attribute, np.ndarray]:
        """`lengths` has the number of new nodes of each type, and new edges of each relation."""
        names = list(dict.fromkeys(name for _, name in self.attributes))
        if not isinstance(given, dict) or not all(name in names for name in given):
            raise InputError(
                "new_attributes must be a dict whose keys are among the attributes that the model "
                f"reads: {', '.join(names) or 'none'}"
            )
        found = {}
        for attribute, stored in self.attributes.items():
            if attribute.owner not in lengths:
                continue
            values = given.get(attribute.name)
            count = lengths[attribute.owner]
            values = values.get(attribute.owner) if isinstance(values, dict) else values
            if values is None and count:
                if self._learned_rows.get(str(attribute.owner)) == attribute.name:
                    raise InputError(
                        f"the model has learned a row for each {attribute.owner}, in "
                        f"{attribute.name}, so a new one has none, unless new_attributes gives it"
                    )
                kind = "edge" if attribute.is_of_edges else "node"
                raise InputError(
                    f"the model reads {attribute}, so new_attributes needs it for each new {kind}"
                )
            found[attribute] = _rows_like(stored, values, count, f"the new {attribute}")
        return found

    def by_relation(self, given: Any) -> list[tuple[Relation, Any]]:
        relations = self.schema.relations
        if given is None:
            return []
        if not isinstance(given, dict) and len(relations) == 1:
            return [(relations[0], given)]
        if not isinstance(given, dict) or not all(key in relations for key in given):
            known = ", ".join(str(tuple(relation)) for relation in relations)
            raise InputError(f"new_edges must be a dict whose keys are among the relations {known}")
        return [(Relation(*key), edges) for key, edges in given.items()]


def by_type(given: Any, node_type: str) -> dict[str, Any]:
    """What is not in a dict is of this node type."""
    return given if isinstance(given, dict) else {} if given is None else {node_type: given}


def _array_of(given: Any, where: str) -> np.ndarray:
    try:
        return as_array(given)
    except Exception:
        with reading(where, "an array"):  # entering this at once would cost a tenth of a call
            raise


def _rows_like(stored: np.ndarray, given: Any, count: int, where: str) -> np.ndarray:
    rows = _array_of(given, where) if count else stored[:0]
    shape = (count, *stored.shape[1:])
    if rows.shape != shape or rows.dtype.kind not in "biuf":
        raise InputError(
            f"{where} must have the shape {list(shape)}, not {rows.dtype} {list(rows.shape)}"
        )
    with np.errstate(all="ignore"):
        converted = rows.astype(stored.dtype)
    if not (np.isfinite(converted) if stored.dtype.kind == "f" else converted == rows).all():
        raise InputError(f"{where} has a value that is not a finite {stored.dtype}")
    return converted


def _checked_edges(relation: Relation, given: Any, counts: dict[str, int]) -> np.ndarray:
    edges = _array_of(given, "new_edges")
    if edges.ndim != 2 or len(edges) != 2 or (edges.dtype.kind not in "iu" and edges.size):
        raise InputError(
            f"new_edges must be integers of the shape [2, edges], not {edges.dtype} "
            f"{list(edges.shape)}"
        )
    ends = np.array(edges, np.int64, order="C")  # a copy, since kernels trust what is checked here
    if not _are_within(ends, counts[relation.source], counts[relation.target]):
        for ids, node_type in zip(edges, (relation.source, relation.target), strict=True):
            check_range(ids, counts[node_type], "new_edges", node_type)
    return ends


@kept_kernel(is_brief=True)
def _are_within(edges: np.ndarray, sources: int, targets: int) -> bool:
    """Is several times as fast as NumPy's extremes, which matters to a call with one new node."""
    are_within = True
    for place in range(edges.shape[1]):
        are_within &= 0 <= edges[0, place] < sources and 0 <= edges[1, place] < targets
    return are_within
