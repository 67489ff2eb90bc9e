"""Counts the minimum work per sample in given batches, whichever backend computes them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from rgat_bench.engine.inputs import Inputs
from rgat_bench.graph.links import BestTargets
from rgat_bench.graph.topology import Graph, Schema
from rgat_bench.harness.official import imitates_igbh
from rgat_bench.harness.sut import SAMPLES_KEPT
from rgat_bench.host.devices import CPU
from rgat_bench.links.forms import VectorForm, ranking_form
from rgat_bench.models.base import WHOLE_GRAPH
from rgat_bench.network.copies import Copy
from rgat_bench.network.description import Aggregator, Network
from rgat_bench.network.edges import term_edges
from rgat_bench.network.folding import with_folded_keys
from rgat_bench.network.own_rows import with_own_rows_in_sums
from rgat_bench.network.planning import planned_updates
from rgat_bench.runtime.result import Work
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.settings import SamplingSettings
from rgat_bench.sampling.subgraph import Subgraph

# With ten million papers, a batch of 1,024 still reads two thirds of the rows that its samples
# would read alone, and IGBH-full shares less than that.
_MIN_UNSHARED_FRACTION = 0.5
_COUNTS = "operations", "feature_values", "rows", "edges", "rows_alone"
_ENOUGH_ROWS = 2_000_000  # with wide fan-outs, each sample alone may reach much of the graph


def needed_work(inputs: Inputs, sampling: SamplingSettings, batches: Sequence[np.ndarray]) -> Work:
    """A pair needs both of its nodes. A recommendation needs its source, and all the products."""
    task = inputs.dataset.task
    wanted = task.wanted
    times = None
    if (moments := inputs.dataset.sample_moments()) is not None:  # the batches have only the ids
        numbers = task.in_batches(len(batches), max(map(len, batches)))
        batches, times = list(task.samples[numbers]), moments[numbers]
    if not wanted or isinstance(links := inputs.links, str):
        return _work_of_nodes(inputs, sampling, batches, times)
    ends = [batch.reshape(len(batch), -1).T for batch in batches]
    parts = []
    for node_type, encoder in links.encoders.items():
        types = links.relation.source, links.relation.target
        own = [place for place in range(len(ends[0])) if types[place] == node_type]
        if own:
            of_type = inputs.with_model(encoder)
            own_times = None if times is None else np.tile(times, len(own))
            seeds = [each[own].ravel() for each in ends]
            parts += [_work_of_nodes(of_type, sampling, seeds, own_times)] * len(own)
    counts = {name: [getattr(part, name) for part in parts] for name in _COUNTS}
    work = {name: None if None in each else sum(each) for name, each in counts.items()}
    if isinstance(wanted, BestTargets) and work["operations"] and links.decoder:
        targets = inputs.dataset.node_counts[links.relation.target]
        targets = targets if wanted.candidates is None else len(wanted.candidates)
        form = ranking_form(links.decoder)
        products = 2 * targets * form.targets.width(links.decoder.widths[1])
        is_known = isinstance(form, VectorForm) and not inputs.dataset.clock
        work["operations"] = work["operations"] + products if is_known else None
    return Work(**work)


def _work_of_nodes(
    inputs: Inputs,
    sampling: SamplingSettings,
    batches: Sequence[np.ndarray],
    times: Sequence[np.ndarray] | np.ndarray | None,
) -> Work:
    """Only a graph that stands in for IGBH-full can be faulted for sharing too many neighbours."""
    # Every sampler draws from the same distribution, and ours is the fastest.
    sampler = replace(inputs.sampler(sampling), fresh=False)
    seeds = np.concatenate(batches)
    model = inputs.model
    if model.plan == WHOLE_GRAPH:
        return _whole_graph_work(sampler.graph, model.schema.widths, len(batches) / len(seeds))
    network = (
        None if model.obstacle else with_own_rows_in_sums(model.as_network().map(Tensor.detach))
    )
    if times is None:
        times = [sampler.graph.own_times([sampler.seed_type], batch) for batch in batches]
    subgraphs = (sampler.sample(ids, times=at) for ids, at in zip(batches, times, strict=True))
    counts = (_count(network, model.schema, subgraph) for subgraph in subgraphs)
    rows, values, edges, operations = np.sum(list(counts), axis=0) / len(seeds)
    alone = _rows_alone(sampler, seeds[:SAMPLES_KEPT], np.concatenate(times))
    return Work(
        operations=operations if network else None,
        feature_values=values,
        rows=rows,
        edges=edges,
        rows_alone=alone,
        shares_too_much=imitates_igbh(inputs.dataset)
        and not sampler.disjoint
        and bool(rows < _MIN_UNSHARED_FRACTION * alone),
    )


def _whole_graph_work(graph: Graph, widths: dict[str, int], batches_per_sample: float) -> Work:
    rows = sum(graph.node_counts.values())
    values = sum(count * widths[name] for name, count in graph.node_counts.items())
    return Work(
        operations=None,
        feature_values=values * batches_per_sample,
        rows=rows * batches_per_sample,
        edges=sum(len(sources) for _, sources in graph.adjacency.values()) * batches_per_sample,
        rows_alone=rows,
    )


def _rows_alone(sampler: NeighbourSampler, seeds: np.ndarray, times: np.ndarray) -> float:
    rows: list[int] = []
    while len(rows) < len(seeds) and sum(rows) < _ENOUGH_ROWS:
        subgraph = sampler.sample(seeds[[len(rows)]], times=times[[len(rows)]])
        rows.append(sum(map(len, subgraph.nodes.values())))
    return sum(rows) / len(rows)


def _count(
    network: Network | None, schema: Schema, subgraph: Subgraph
) -> tuple[int, int, int, int]:
    """Counts the distinct rows, the values in them, the edges and the operations."""
    rows = {name: len(np.unique(ids)) for name, ids in subgraph.nodes.items()}
    edges = sum(len(sources) for _, sources in subgraph.edges.values())
    values = sum(count * schema.widths[name] for name, count in rows.items())
    operations = _operations(network, schema.seed_type, subgraph) if network else 0
    return sum(rows.values()), values, edges, operations


def _operations(network: Network, seed_type: str, subgraph: Subgraph) -> int:
    """Counts the operations in the matrix products, with each term in its cheapest form."""
    total = 0
    network = with_folded_keys(network, seed_type, lambda: subgraph, edge_cost=0)
    for output, hops, update in planned_updates(network, seed_type):
        for term in update.terms:
            rows = subgraph.reached[output.node_type][hops]
            if (
                term.aggregator == Aggregator.LOOKUP
                or (term.matching and not term.has_folded_keys)
                or isinstance(term.weights, Copy)
            ):
                continue
            if term.relation:
                u, v = term_edges(subgraph, CPU, term, hops).ends.numpy()
                targets = len(np.unique(v))
                rows = (
                    targets
                    if term.aggregator in (Aggregator.MAX, Aggregator.MATCHING)
                    else min(len(np.unique(u)), targets)
                )
            total += 2 * rows * term.weights.numel()
    return total
