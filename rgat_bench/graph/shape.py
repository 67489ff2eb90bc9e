"""Checks the nodes and edges that a user adds or removes, against the shape of the graph."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import as_array, check_range
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.clock import ALWAYS
from rgat_bench.graph.dates import as_times
from rgat_bench.graph.mirrors import Origins, with_mirrors
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import MAX_NODES, Attribute, Owner, Relation, edge_keys
from rgat_bench.host.compiled import kept_kernel


class GivenChange(NamedTuple):
    """Holds a change as a user gives it. Each part is one value, or a dict by type or relation."""

    nodes: Any = None
    edges: Any = None
    attributes: Any = None
    ids: Any = None
    add_reverse: bool = False
    removed: Any = None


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
        self.clock = dataset.clock
        self._flat_types = dataset.form.flat_types
        self._wide_types = set(dataset.form.wide_features)
        examples = (
            {} if dataset.is_igbh else {t: dataset.example_rows(t) for t in dataset.node_counts}
        )
        self._wide_integers = {name for name, row in examples.items() if row.dtype == torch.int64}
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
        if node_type in self._wide_integers:  # joined to rows of floats, others would be rounded
            with np.errstate(invalid="ignore"):
                whole = rows.astype(np.int64)
            return whole if (whole == rows).all() else rows
        return rows

    def rows_for(self, node_type: str, nodes: np.ndarray, given: Any) -> np.ndarray:
        """Checks the rows that are to replace these nodes' features."""
        if node_type in self.featureless - self._wide_types:
            raise InputError(f"{node_type} has no features to replace")
        rows = self.rows_of(node_type, given, "rows")
        if len(nodes) != len(rows):
            raise InputError(f"there are {len(nodes):,} ids and {len(rows):,} rows")
        if len(np.unique(nodes)) < len(nodes):
            raise InputError("ids names a node twice, and a node has only one row")
        return rows

    def additions(
        self, given: GivenChange, node_type: str, first_counts: dict[str, int]
    ) -> Additions:
        """Takes nodes' numbers. Rows that are not in a dict are of this node type."""
        rows = {}
        edges = {}
        counts = first_counts.copy()
        for name, values in by_type(given.nodes, node_type).items():
            rows[name] = self.rows_of(name, values, "new_nodes")
            counts[name] += len(rows[name])
            if counts[name] > MAX_NODES:
                raise InputError(f"a type may have at most {MAX_NODES:,} nodes")
        for relation, values in self.by_relation(given.edges):
            edges[relation] = _checked_edges(relation, values, counts, "new_edges")
        removed = {} if given.removed is None else self._removed(given, first_counts)
        additions = Additions(rows, edges, first_counts, counts, {}, {}, removed)
        if given.add_reverse or self.attributes or given.attributes or self.clock:
            additions = self._with_data(additions, given)
        return self._with_loops(additions) if self._has_self_loops else additions

    def _removed(self, given: GivenChange, counts: dict[str, int]) -> dict[Relation, np.ndarray]:
        where = "the edges to remove"
        listed = self.by_relation(given.removed, where)
        pairs = {r: _checked_edges(r, values, counts, where) for r, values in listed}
        if given.add_reverse:
            pairs, _ = with_mirrors(pairs, self.schema.relations)
        return {
            r: edge_keys(u, v)[(u != v) | (not self._has_self_loops or r.source != r.target)]
            for r, (u, v) in pairs.items()
        }

    def _with_loops(self, additions: Additions) -> Additions:
        """Our own models need exactly one loop on each node, and read no data of the edges."""
        for relation in (r for r in self.schema.relations if r.source == r.target):
            new = np.arange(
                additions.first_counts[relation.target], additions.node_counts[relation.target]
            )
            given = additions.edges.get(relation, np.empty((2, 0), np.int64))
            is_kept = given[0] != given[1]
            additions.edges[relation] = np.ascontiguousarray(
                np.hstack([given[:, is_kept], [new, new]])
            )
            if self.clock and relation in self.clock.owners:
                times = additions.times.get(relation, new[:0])
                additions.times[relation] = np.append(times[is_kept], np.full(len(new), ALWAYS))
        return additions

    def _with_data(self, additions: Additions, given: GivenChange) -> Additions:
        """Adds the mirrors, and then the attributes and times of all that is new."""
        named = self._named_attributes(given.attributes or {})
        lengths: dict[Owner, int] = {name: len(rows) for name, rows in additions.rows.items()}
        lengths |= {relation: edges.shape[1] for relation, edges in additions.edges.items()}
        origins: dict[Any, Origins] = {}
        if given.add_reverse:
            edges, origins = with_mirrors(additions.edges, self.schema.relations)
            additions = additions._replace(edges=edges)

        taken: set[Attribute] = set()

        def gathered(attribute: Attribute, read: Any) -> np.ndarray:
            values = named.get(attribute.name)
            parts = []
            for owner, places in origins.get(attribute.owner, [(attribute.owner, slice(None))]):
                own = values.get(owner) if isinstance(values, dict) else values
                parts.append(read(attribute, own, lengths[owner])[places])
                taken.add(Attribute(owner, attribute.name))
            return np.concatenate(parts)

        owners = lengths.keys() | origins.keys()
        for attribute in self.attributes:
            if attribute.owner in owners:
                additions.attributes[attribute] = gathered(attribute, self._attribute_rows)
        if self.clock:
            for owner in self.clock.owners & owners:
                additions.times[owner] = gathered(
                    Attribute(owner, self.clock.attribute), self._moments
                )
        _require_taken(named, taken)
        return additions

    def _named_attributes(self, given: Any) -> dict[str, Any]:
        names = dict.fromkeys(name for _, name in self.attributes)
        names |= {self.clock.attribute: None} if self.clock else {}
        if not isinstance(given, dict) or not given.keys() <= names.keys():
            raise InputError(
                "new_attributes must be a dict whose keys are among the attributes that the model "
                f"reads: {', '.join(names) or 'none'}"
            )
        return given

    def _attribute_rows(self, attribute: Attribute, values: Any, count: int) -> np.ndarray:
        stored = self.attributes[attribute]
        if values is not None and self.clock and attribute.name == self.clock.attribute:
            values = self.clock.in_its_unit(as_times(values, "new_attributes"), "new_attributes")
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
        return _rows_like(stored, values, count, f"the new {attribute}")

    def _moments(self, attribute: Attribute, values: Any, count: int) -> np.ndarray:
        """What is given no time, or NaN, always counts."""
        moments = np.full(count, ALWAYS)
        if values is None or not (clock := self.clock):
            return moments
        where = f"the new {attribute}"
        times = as_times(values, where, may_lack=True).reshape(-1)
        if len(times) != count:
            raise InputError(f"{where} must have {count:,} times, not {len(times):,}")
        has_time = ~np.isnan(times)
        times = clock.in_its_unit(times[has_time], where)
        # They are rounded as the graph's own were.
        like = np.empty(0, clock.dtype if clock.is_float else np.int64)
        moments[has_time] = clock.stored(_rows_like(like, times, len(times), where))
        return moments

    def by_relation(self, given: Any, where: str = "new_edges") -> list[tuple[Relation, Any]]:
        relations = self.schema.relations
        if given is None:
            return []
        if not isinstance(given, dict) and len(relations) == 1:
            return [(relations[0], given)]
        if not isinstance(given, dict) or not all(key in relations for key in given):
            known = ", ".join(str(tuple(relation)) for relation in relations)
            raise InputError(f"{where} must be a dict whose keys are among the relations {known}")
        return [(Relation(*key), edges) for key, edges in given.items()]


def by_type(given: Any, node_type: str) -> dict[str, Any]:
    """What is not in a dict is of this node type."""
    return given if isinstance(given, dict) else {} if given is None else {node_type: given}


def _require_taken(named: dict[str, Any], taken: set[Attribute]) -> None:
    """A time that was dropped would let its edge count too early."""
    for name, values in named.items():
        owners = {key.owner for key in taken if key.name == name}
        for owner, rows in values.items() if isinstance(values, dict) else [(None, values)]:
            if not (owner in owners if owner else owners) and _array_of(rows, name).size:
                raise InputError(
                    f"new_attributes has {name}{f' for {owner}' if owner else ''}, and none of the "
                    "given nodes or edges takes it; a mirror takes that of the edge it mirrors"
                )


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


def _checked_edges(
    relation: Relation, given: Any, counts: dict[str, int], where: str
) -> np.ndarray:
    edges = _array_of(given, where)
    if edges.ndim != 2 or len(edges) != 2 or (edges.dtype.kind not in "iu" and edges.size):
        raise InputError(
            f"{where} must be integers of the shape [2, edges], not {edges.dtype} "
            f"{list(edges.shape)}"
        )
    ends = np.array(edges, np.int64, order="C")  # a copy, since kernels trust what is checked here
    if not _are_within(ends, counts[relation.source], counts[relation.target]):
        for ids, node_type in zip(edges, (relation.source, relation.target), strict=True):
            check_range(ids, counts[node_type], where, node_type)
    return ends


@kept_kernel(is_brief=True)
def _are_within(edges: np.ndarray, sources: int, targets: int) -> bool:
    """Is several times as fast as NumPy's extremes, which matters to a call with one new node."""
    are_within = True
    for place in range(edges.shape[1]):
        are_within &= 0 <= edges[0, place] < sources and 0 <= edges[1, place] < targets
    return are_within
