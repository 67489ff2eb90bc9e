"""Imports a user's module once, and chooses a plan for each node type that is asked for."""

import copy
import hashlib
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import Owner
from rgat_bench.host.devices import CPU
from rgat_bench.importing.algebra import UnsupportedError
from rgat_bench.importing.arguments import Form
from rgat_bench.importing.calling import Caller, ModuleError
from rgat_bench.importing.categories import categories_of, require_categories, types_of
from rgat_bench.importing.confirming import require_own_answer, subgraphs_agree
from rgat_bench.importing.fitting import CallOptions, Fit, fit_module
from rgat_bench.importing.loading import weights_digest
from rgat_bench.importing.locality.finding import Locality, find_localities
from rgat_bench.importing.parts import Part
from rgat_bench.importing.plans import Imported, NetworkPlan, Plan, SubgraphPlan, WholeGraphPlan
from rgat_bench.importing.probes import Probe, agree
from rgat_bench.importing.subgraphs import SubgraphRunner
from rgat_bench.importing.tracing import Traced, trace
from rgat_bench.importing.whole_graph import WholeGraph
from rgat_bench.network.description import FEATURES, Network, Table
from rgat_bench.network.interpreter import run_on_subgraph
from rgat_bench.network.planning import hops_needed, planned_updates
from rgat_bench.network.verifier import MalformedNetworkError, verify_network
from rgat_bench.options.settings import EVERY_EDGE, MAX_HOPS
from rgat_bench.sampling.sampler import drops_edges
from rgat_bench.sampling.subgraph import Subgraph

# The sizes differ, so that a constant which came from the number of nodes fails the check.
_TRACED_NODES = 11
_CHECKED_NODES = 7, 60
_WATCHED_NODES = 37, 53, 71, 89
_ROUNDING_TOLERANCE = 1e-2  # only rounding may differ, and a true dependence is far larger


@torch.no_grad()
def import_module(
    module: nn.Module, dataset: Dataset, fanouts: tuple[int, ...] | None, options: CallOptions
) -> Plan:
    """Takes a copy that `load_module` made, and returns the plan for the task's node type.

    Without fan-outs, it keeps every edge.
    """
    fit = fit_module(module, dataset, options)
    return _Importer(fit, dataset, fanouts, options).plan_for(fit, dataset)


class _Importer:
    """Watches and traces the module once, for all the types that it gives outputs for.

    What that shows of a type is confirmed on the user's graph when the type is first asked for.
    """

    def __init__(
        self, fit: Fit, source: GraphSource, fanouts: tuple[int, ...] | None, options: CallOptions
    ) -> None:
        caller = fit.caller
        self._fit = fit
        self._fanouts = fanouts
        self._graph = caller.graph_in(source)
        self._digest = _digest(caller, options)
        self._localities: dict[str, Locality] = {}
        self._traced: Traced = {}
        self._whole: WholeGraph | None = None
        if not fit.needs_whole_graph:
            probes = (caller.full_probe(source, nodes) for nodes in _WATCHED_NODES)
            self._localities = find_localities(caller, probes)
            self._traced = trace(caller.converted(), caller.full_probe(source, _TRACED_NODES))

    @torch.no_grad()
    def plan_for_type(self, node_type: str, source: GraphSource) -> Plan:
        if not source.node_counts[node_type]:
            raise InputError(f"the graph has no nodes of the type {node_type}")
        if not source.has_changed:
            return self.plan_for(self._fit.for_type(node_type, source, self._whole), source)
        importer = copy.copy(self)
        importer._graph = source.graph
        importer._whole = None
        fit = self._fit._replace(caller=self._fit.caller._replace(form=Form.of(source)))
        return importer.plan_for(fit.for_type(node_type, source, None), source)

    def plan_for(self, fit: Fit, source: GraphSource) -> Plan:
        caller = fit.caller
        is_sampled = drops_edges(self._graph, caller.seed_type, self._fanouts or ())
        locality, network, obstacle = self._confirmed(fit, source, is_sampled)
        if not network:
            _require_exact_rows(caller, source)
        imported = Imported(
            caller=caller,
            source=source,
            graph=self._graph,
            outputs=fit.outputs,
            widest_row=fit.widest_row,
            digest=self._digest,
            plan_for_type=self.plan_for_type,
        )
        fanouts = self._fanouts or ()
        if is_sampled:
            _require_samplable(fit, source, locality, fanouts)
        elif locality.obstacle:
            whole = self._whole_graph(caller, source, locality.obstacle)
            return WholeGraphPlan(imported, whole, obstacle)
        else:
            # A network takes degrees from the whole graph. A module counts them in further hops.
            hops = hops_needed(network, caller.seed_type) if network else locality.depth
            fanouts += (EVERY_EDGE,) * (max(1, hops) - len(fanouts))
        if network:
            return NetworkPlan(imported, fanouts, is_sampled, network)
        return SubgraphPlan(imported, fanouts, is_sampled, obstacle, not locality.obstacle)

    def _confirmed(
        self, fit: Fit, source: GraphSource, is_sampled: bool
    ) -> tuple[Locality, Network | None, str | None]:
        """Returns what holds on the user's own rows: a network, or else why there is none."""
        caller = fit.caller
        if fit.needs_whole_graph:
            require_own_answer(caller, source, None)
            return Locality(fit.needs_whole_graph), None, fit.needs_whole_graph
        locality = self._localities[caller.seed_type]
        if locality.depth > MAX_HOPS and not is_sampled:
            locality = Locality(f"it reads more than {MAX_HOPS} hops, which is the sampler's limit")
        part = Part.of(source, self._graph, caller.seed_type, locality.depth + 1, fit.widest_row)
        require_own_answer(caller, source, part)
        if not locality.obstacle and _remembers(fit):
            locality = Locality("it keeps something of the graph from one call to the next")
        trial = caller.converted()  # one copy serves all further passes
        if not locality.obstacle:
            expected = trial.on(part.probe)
            if not subgraphs_agree(trial, part.probe, expected, locality.depth):
                locality = Locality("its output on a subgraph differs from that on a larger graph")
        if not (locality.obstacle or is_sampled) and (part_lacked := _lacked_early(trial, source)):
            locality = Locality(f"it takes other steps at a time when {part_lacked} was empty")
        try:
            network = self._network(trial, fit.outputs, source)
        except (UnsupportedError, MalformedNetworkError) as error:
            return locality, None, str(error)
        if locality.obstacle:
            return locality, None, locality.obstacle
        if not _is_right_in_fp32(network, caller, part.probe, expected):
            reason = "in fp32, its layers would not give its own output on the graph's rows"
            return locality, None, reason
        return locality, network, None

    def _network(self, caller: Caller, outputs: int, source: GraphSource) -> Network:
        """Compares the traced network with the module, on graphs other than the traced one."""
        seed_type = caller.seed_type
        if isinstance(network := self._traced[seed_type], str):
            raise UnsupportedError(network)
        schema = source.schema._replace(seed_type=seed_type)
        verify_network(network, schema, self._graph.attributes, outputs)
        categories = categories_of(network, seed_type)
        require_categories(source, self._graph, categories)
        limits = categories | types_of(network, seed_type)
        read = {table for each in planned_updates(network, seed_type) for table in each.inputs()}
        # The module may look these up for another type's output, and fail on random numbers.
        unread = [name for name in caller.exact_types if Table(FEATURES, name) not in read]
        probes = [
            caller.full_probe(source, nodes).randomised(limits, unread) for nodes in _CHECKED_NODES
        ]
        empty = caller.form.empty_parts
        try:
            if not all(_describes(network, caller, probe) for probe in probes):
                raise UnsupportedError("its output differs from what its layers seem to compute")
            if empty and not _describes(network, caller, probes[-1].without(empty)):
                raise UnsupportedError("it takes other steps where a type or a relation is empty")
        except ModuleError as error:
            raise UnsupportedError(f"it fails on a small graph, with {error.kind}") from error
        return network

    def _whole_graph(self, caller: Caller, source: GraphSource, reason: str) -> WholeGraph:
        """All types share one copy of the edges, which is in the user's order if the first is."""
        if not self._whole:
            self._whole = WholeGraph(source, reason, caller.attributes)
        return self._whole.because(reason)


def _digest(caller: Caller, options: CallOptions) -> str:
    """It is another model if it is called in another way, or with other attributes of nodes."""
    digest = weights_digest(caller.module)
    method = vars(caller.module).get("forward")
    read = [
        hashlib.sha256(np.ascontiguousarray(rows).reshape(-1).data).hexdigest()
        for key, rows in caller.attributes.items()
        if not (key.is_of_edges or key in caller.own_tables)
    ]
    choices = options.inputs, caller.output_place, getattr(method, "method", None), read
    if not any(choices):
        return digest
    return hashlib.sha256(repr((digest, [each or None for each in choices])).encode()).hexdigest()


def _require_exact_rows(caller: Caller, source: GraphSource) -> None:
    if caller.exact_types and source.is_converted:
        node_type = caller.exact_types[0]
        kind = str(caller.examples[node_type].dtype).removeprefix("torch.")
        raise InputError(
            f"the model takes {node_type}'s features in {kind}, and {source.feature_dtype} would "
            "round them; leave out --feature-dtype"
        )


def _describes(network: Network, caller: Caller, probe: Probe) -> bool:
    expected = caller.on(probe)
    found = _output_of(network, probe, caller.seed_type, torch.float64)
    return bool(expected.isfinite().all()) and agree(found, expected)


def _is_right_in_fp32(network: Network, caller: Caller, part: Probe, expected: Tensor) -> bool:
    """The module's own rounding may be the larger, as that of batch norm far from zero is."""
    found = _output_of(network, part, caller.seed_type, torch.float32)
    if agree(found, expected):
        return True
    with suppress(ModuleError):  # a module may insist on its own types of number
        exact = caller.converted(CPU, torch.float64).on(part)
        return agree(found, exact) and agree(expected, exact, _ROUNDING_TOLERANCE)
    return False


def _output_of(network: Network, probe: Probe, seed_type: str, dtype: torch.dtype) -> Tensor:
    features = {name: rows.to(dtype) for name, rows in probe.x.items()}
    subgraph = Subgraph.of_whole(probe.as_graph(), hops_needed(network, seed_type))
    return run_on_subgraph(network.map(lambda t: t.to(dtype)), subgraph, features, seed_type)


def _remembers(fit: Fit) -> bool:
    """A cache may be renewed only when the sizes change, so these two graphs have equal sizes."""
    assert fit.first_pass
    probe, expected = fit.first_pass
    used = fit.caller.converted()
    used.on(probe.backwards())
    return not agree(used.on(probe), expected)


def _lacked_early(caller: Caller, source: GraphSource) -> Owner | None:
    """Finds a type or a relation that was once empty, if the module notices that."""
    if not (clock := source.clock):
        return None
    relations = (r for r in source.schema.relations if clock.owners & {r, r.source, r.target})
    timed_types = (name for name in source.node_counts if name in clock.owners)
    runner = SubgraphRunner.of(caller)
    parts: list[Owner] = [*relations, *timed_types]
    return next(
        (p for p in parts if p != caller.seed_type and runner.notices_lack_of(p, source)), None
    )


def _require_samplable(
    fit: Fit, dataset: GraphSource, locality: Locality, fanouts: tuple[int, ...]
) -> None:
    if fit.needs_whole_graph:
        raise InputError(f"the model's {fit.needs_whole_graph}; leave out --fanouts")
    if len(fanouts) < locality.hops:
        raise InputError(
            f"the model has {locality.hops} layers that pass messages, so --fanouts needs "
            f"{locality.hops} numbers, not {len(fanouts)}"
        )
    if not locality.obstacle:
        return
    probe = fit.caller.probe(dataset, _WATCHED_NODES[0])
    forwards, backwards = (fit.caller.converted().on(each) for each in (probe, probe.backwards()))
    if not agree(backwards.flip(0), forwards, _ROUNDING_TOLERANCE):
        raise InputError(
            "the model's output depends on how the nodes are numbered, and sampling renumbers "
            "them; leave out --fanouts"
        )
