"""Holds the whole graph as a module takes it, and makes passes that are refused if too large."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.features import RowReader
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import Attribute, Relation, edge_keys
from rgat_bench.host.limits import require_memory
from rgat_bench.importing.allocations import Allocations
from rgat_bench.importing.calling import (
    Call,
    Caller,
    CallStack,
    ModuleError,
    TooLargeError,
    tensors_in,
    users_code,
)
from rgat_bench.importing.probes import Probe, agree
from rgat_bench.importing.snapshots import outputs_as_of
from rgat_bench.options.pickling import copied

APPROXIMATE = "--fanouts gives an approximate answer, from sampled subgraphs"
_EDGE_BYTES = 16


class WholeGraph:
    """Has the edges and the attributes. Each pass is given the features, which may change."""

    def __init__(
        self, source: GraphSource, reason: str, attributes: Mapping[Attribute, np.ndarray]
    ) -> None:
        """`reason` names the layer that needs the whole graph, and says why."""
        self.node_counts = source.node_counts
        self.reason = reason
        rows = sum(n * source.example_rows(t).nbytes for t, n in self.node_counts.items())
        edges = sum(len(sources) for _, sources in source.graph.adjacency.values())
        copies = _EDGE_BYTES * edges + sum(values.nbytes for values in attributes.values())
        require_room(rows + 2 * copies, "the graph", reason)  # each pass makes its own copies
        self._attributes = {key: torch.tensor(values) for key, values in attributes.items()}
        given = source.given_edges()
        self._has_lost_order = given is None
        arrays = given or {r: each.edge_index() for r, each in source.graph.adjacency.items()}
        self._edges = {relation: torch.from_numpy(array) for relation, array in arrays.items()}
        self._times = source.given_times()

    def because(self, reason: str) -> "WholeGraph":
        whole = copy.copy(self)
        whole.reason = reason
        return whole

    def grown(self, additions: Additions) -> "WholeGraph":
        """The new edges come after the others."""
        whole = copy.copy(self)
        whole.node_counts = additions.node_counts
        whole._edges = edges = dict(self._edges)
        whole._attributes = attributes = dict(self._attributes)
        whole._times = times = dict(self._times)
        for relation, keys in additions.removed.items():
            is_kept: Any = ~np.isin(edge_keys(*edges[relation].numpy()), keys)
            edges[relation] = edges[relation][:, is_kept]
            attributes |= {
                k: rows[is_kept] for k, rows in attributes.items() if k.owner == relation
            }
            times |= {relation: times[relation][is_kept]} if relation in times else {}
        for relation, new in additions.edges.items():
            edges[relation] = torch.cat([edges[relation], torch.tensor(new)], 1)
        for key in attributes.keys() & additions.attributes.keys():
            attributes[key] = torch.cat([attributes[key], torch.tensor(additions.attributes[key])])
        for owner, moments in additions.times.items():
            times[owner] = np.concatenate([times[owner], moments])
        return whole

    @torch.no_grad()
    def outputs_as_of(
        self, caller: Caller, x: Mapping[str, Tensor], seeds: np.ndarray, moments: np.ndarray
    ) -> Tensor:
        """Each pass has a new copy of the module, which may keep something of a later graph."""

        def run(snapshot: Probe) -> Tensor:
            with users_code("the graph as it stood at a seed's time"):
                return caller._replace(module=copied(caller.module))(snapshot)

        return outputs_as_of(run, self.with_rows(x), self._times, caller.seed_type, seeds, moments)

    def readers_of(self, source: GraphSource) -> dict[str, RowReader]:
        return {name: source.given_rows(name) for name in self.node_counts}

    def rows(self, readers: Mapping[str, RowReader]) -> dict[str, Tensor]:
        return {name: read(np.arange(self.node_counts[name])) for name, read in readers.items()}

    def with_rows(self, x: Mapping[str, Tensor]) -> Probe:
        """Copies the rest to the rows' device, since a module may change its arguments in place."""
        device = next(iter(x.values())).device
        edges = {relation: each.to(device, copy=True) for relation, each in self._edges.items()}
        attributes = {key: rows.to(device, copy=True) for key, rows in self._attributes.items()}
        return Probe(dict(x), edges, attributes)

    @torch.no_grad()
    def output(
        self,
        caller: Caller,
        features: Mapping[str, RowReader],
        stack: CallStack | None = None,
        order: Mapping[Relation, Tensor] | None = None,
    ) -> Tensor:
        """Makes one pass, by default with the edges in their given order."""
        calls = stack or CallStack()
        given = self.with_rows(self.rows(features)).with_edges(order or {})

        def check(needed: int) -> None:
            require_room(needed, f"one step of {calls.culprit()}", self.reason)

        with users_code("the whole graph"):
            typed = caller.typed(given)
            with calls.watching(caller.module), Allocations(check):
                return caller.output(typed)

    def require_order_not_to_matter(
        self, caller: Caller, features: Mapping[str, RowReader]
    ) -> None:
        """Where a store has only its own order of edges, any other must give the same output."""
        if not self._has_lost_order:
            return
        stored = _Totals()
        other = _Totals()
        expected = self.output(caller, features, stored)
        rng = np.random.default_rng(0)
        shuffled = {
            r: torch.from_numpy(rng.permutation(e.shape[1])) for r, e in self._edges.items()
        }
        with suppress(ModuleError):  # an LSTM demands sorted targets
            if agree(self.output(caller, features, other, shuffled), expected):
                return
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
