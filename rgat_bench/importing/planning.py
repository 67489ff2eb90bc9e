"""Chooses how a module is answered: from its description, on subgraphs, or on the whole graph.

With every edge kept, each of these gives the module's own forward pass over the whole graph.
"""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.topology import Graph
from rgat_bench.host.devices import CPU
from rgat_bench.importing.algebra import UnsupportedError
from rgat_bench.importing.calling import Caller
from rgat_bench.importing.categories import categories_of, require_categories, types_of
from rgat_bench.importing.confirming import require_own_answer, subgraphs_agree
from rgat_bench.importing.fitting import Fit
from rgat_bench.importing.locality.finding import Locality, find_locality
from rgat_bench.importing.parts import Part, widest_row
from rgat_bench.importing.probes import Probe, agree
from rgat_bench.importing.tracing import trace
from rgat_bench.network.description import Network
from rgat_bench.network.interpreter import run_on_subgraph
from rgat_bench.network.planning import hops_needed
from rgat_bench.network.verifier import MalformedNetworkError, verify_network
from rgat_bench.options.settings import EVERY_EDGE, MAX_HOPS
from rgat_bench.sampling.sampler import drops_edges
from rgat_bench.sampling.subgraph import Subgraph

# The sizes differ, so that a constant which came from the number of nodes fails the check.
_TRACED_NODES, _CHECKED_NODES, _WATCHED_NODES = 11, (7, 60), (37, 53, 71, 89)
_ROUNDING_TOLERANCE = 1e-2  # only rounding may differ, and a true dependence is far larger


class Plan(NamedTuple):
    fanouts: tuple[int, ...]
    drops_edges: bool
    not_local: str | None
    """Names the layer that is not known to be local, and says what it does."""
    network: Network | None
    """Is None if there is an `obstacle`."""
    obstacle: str | None
    """Says why the module has no description."""
    widest_row: int

    @property
    def whole_graph_reason(self) -> str | None:
        return None if self.drops_edges else self.not_local


def plan_for(fit: Fit, dataset: Dataset, graph: Graph, fanouts: tuple[int, ...] | None) -> Plan:
    """`graph` has the attributes that the module takes."""
    is_sampled = drops_edges(dataset.graph, dataset.seed_type, fanouts or ())
    locality, network, obstacle = Locality(fit.needs_whole_graph), None, None
    row_width = fit.outputs if fit.needs_whole_graph else widest_row(fit.caller, dataset)
    if not locality.obstacle:
        probes = (fit.caller.full_probe(dataset, nodes) for nodes in _WATCHED_NODES)
        locality = find_locality(fit.caller, probes)
        try:
            network = _traced_network(fit.caller.converted(), dataset, graph)
            verify_network(network, dataset.schema, graph.attributes, fit.outputs)
        except (UnsupportedError, MalformedNetworkError) as error:
            network, obstacle = None, str(error)
    if locality.depth > MAX_HOPS and not is_sampled:
        locality = Locality(f"it reads more than {MAX_HOPS} hops, which is the sampler's limit")
    part = None if fit.needs_whole_graph else Part.of(dataset, graph, locality.depth + 1, row_width)
    require_own_answer(fit.caller, dataset, part)
    if part and not locality.obstacle:
        expected = fit.caller.converted().on(part.probe)
        if _remembers(fit.caller, dataset):
            locality = Locality("it keeps something of the graph from one call to the next")
        elif not subgraphs_agree(fit.caller.converted(), part.probe, expected, locality.depth):
            locality = Locality("its output on a subgraph differs from that on a larger graph")
        elif network and not _is_right_in_fp32(network, fit.caller, part.probe, expected):
            obstacle = "in fp32, its layers would not give its own output on the graph's rows"
    if obstacle := obstacle or locality.obstacle:
        network = None
    if fanouts and is_sampled:
        _require_samplable(fit, dataset, locality, fanouts)
    elif locality.obstacle:
        fanouts = (EVERY_EDGE,)
    else:
        # A network takes degrees from the whole graph. A module counts them in the further hops.
        hops = hops_needed(network, dataset.seed_type) if network else locality.depth
        missing = max(1, hops) - len(fanouts or ())
        fanouts = (fanouts or ()) + (EVERY_EDGE,) * missing
    return Plan(fanouts, is_sampled, locality.obstacle, network, obstacle, row_width)


def _traced_network(caller: Caller, dataset: Dataset, graph: Graph) -> Network:
    """Traces the module on one graph, and compares its network with the module on others."""
    try:
        network = trace(caller, caller.typed(caller.full_probe(dataset, _TRACED_NODES)))
        categories = categories_of(network, dataset.seed_type)
        require_categories(dataset, graph, categories)
        limits = categories | types_of(network, dataset.seed_type)
        probes = [caller.full_probe(dataset, nodes).randomised(limits) for nodes in _CHECKED_NODES]
        if not all(_describes(network, caller, probe) for probe in probes):
            raise UnsupportedError("its output differs from what its layers seem to compute")
        empty = caller.form.empty_parts
        if empty and not _describes(network, caller, probes[-1].without(empty)):
            raise UnsupportedError("it takes other steps where a type or a relation is empty")
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(f"it fails on a small graph, with {type(error).__name__}") from error
    return network


def _describes(network: Network, caller: Caller, probe: Probe) -> bool:
    expected = caller.on(probe)
    found = _output_of(network, probe, caller.seed_type, torch.float64)
    return bool(expected.isfinite().all()) and agree(found, expected)


def _is_right_in_fp32(network: Network, caller: Caller, part: Probe, expected: Tensor) -> bool:
    """The module's own rounding may be the larger, as that of batch norm far from zero is."""
    found = _output_of(network, part, caller.seed_type, torch.float32)
    if agree(found, expected):
        return True
    with suppress(Exception):  # a module may insist on its own types of number
        exact = caller.converted(CPU, torch.float64).on(part)
        return agree(found, exact) and agree(expected, exact, _ROUNDING_TOLERANCE)
    return False


def _output_of(network: Network, probe: Probe, seed_type: str, dtype: torch.dtype) -> Tensor:
    features = {name: rows.to(dtype) for name, rows in probe.x.items()}
    subgraph = Subgraph.of_whole(probe.as_graph(), hops_needed(network, seed_type))
    return run_on_subgraph(network.map(lambda t: t.to(dtype)), subgraph, features, seed_type)


def _remembers(caller: Caller, dataset: Dataset) -> bool:
    """A cache may be renewed only when the sizes change, so these two graphs have equal sizes."""
    probe, used = caller.probe(dataset, _WATCHED_NODES[0]), caller.converted()
    used.on(probe.backwards())
    return not agree(used.on(probe), caller.converted().on(probe))


def _require_samplable(
    fit: Fit, dataset: Dataset, locality: Locality, fanouts: tuple[int, ...]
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
