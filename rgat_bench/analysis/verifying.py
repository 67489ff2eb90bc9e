"""Checks a backend on the batches where backends tend to go wrong, however it samples."""

import time
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.analysis.verify_result import CaseResult, VerifyResult, WorstSample
from rgat_bench.backends.base import Workload
from rgat_bench.engine.checking.comparing import (
    Comparer,
    Comparison,
    MalformedAnswerError,
    classes_in,
    comparer_for,
    errors,
    relative_errors,
    typical_logit,
)
from rgat_bench.engine.checking.opening import format_fault, tolerance_for
from rgat_bench.engine.checking.oracle import Oracle, given_rows, oracle_for, stored_rows
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.inputs import open_inputs
from rgat_bench.engine.loading import LocalBackend
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.errors import InputError
from rgat_bench.graph.formats import TOLERANCES
from rgat_bench.graph.topology import Graph, compress
from rgat_bench.host.hardware import describe_system
from rgat_bench.progress import log, timed_progress
from rgat_bench.sampling.sampler import NeighbourSampler

_ON_STORED_ROWS = "on the stored rows"
_THINNED_SEEDS = 48
_DRAWS_MARGIN = 2  # a backend's own draws may be this many times as far off as ours are
FULL, OVERLAPPING = "full", "overlapping"
_SMALL_BATCH, _SINGLES, _REPEATED_NODES, _MAX_OVERLAPPING = 16, 4, 3, 4
_MAX_CANDIDATES = 1_000_000  # degrees are looked up for this many evenly spaced nodes


class _Outcome(NamedTuple):
    cases: list[CaseResult]
    batches: list[Comparison]


def verify_engine(
    settings: EngineSettings, tolerance: float | None, only_full_batch: bool
) -> VerifyResult:
    """Runs in a process of its own. What opening would refuse becomes a failed case."""
    with closing(Engine(resolve(settings, owns_process=True), is_checked=False)) as engine:
        return engine.call(_verify_backend, tolerance, only_full_batch)


def _verify_backend(
    local: LocalBackend, given_tolerance: float | None, only_full_batch: bool
) -> VerifyResult:
    choices, workload, backend = local.choices, local.workload, local.backend
    if choices.given.has_remote_model:
        raise InputError("to verify an endpoint, give the model that it serves, as to `serve`")
    dataset, samples = choices.dataset, choices.dataset.query_nodes
    tolerance = given_tolerance or tolerance_for(choices)
    own_tolerance = given_tolerance or TOLERANCES[workload.dtype]
    model = open_inputs(choices.given).model  # the backend may have freed the run's own
    plain = model.as_oracle(dataset)
    oracle = oracle_for(plain, dataset, given_rows(dataset), is_thorough=True)
    comparer = comparer_for(backend, workload, oracle, tolerance)
    outcome = _run_cases(comparer, workload, samples, only_full_batch, is_thinned=False)
    if model.weights_digest and not all(case.passed for case in outcome.cases):
        # A module's own rounding may exceed the tolerance, and its own answer is right too.
        as_given = oracle_for(model, dataset, given_rows(dataset), is_thorough=True)
        second = _run_cases(
            comparer._replace(oracle=as_given), workload, samples, only_full_batch, False
        )
        outcome = second if all(case.passed for case in second.cases) else outcome
    cases, samples_for_itself = outcome.cases, False
    if own_tolerance < tolerance and outcome.batches:
        # The rounding of the rows would hide a smaller fault in the backend's own arithmetic.
        oracle = oracle_for(plain, dataset, stored_rows(workload.features))
        comparer = comparer_for(backend, workload, oracle, own_tolerance)
        outcome = _run_cases(comparer, workload, samples, only_full_batch, is_thinned=False)
        worst = max(outcome.cases, key=lambda case: (not case.passed, case.largest_error))
        cases = [*cases, worst.model_copy(update={"name": _ON_STORED_ROWS})]
    saw_draws = all(batch.saw_draws for batch in outcome.batches)
    # Our own kernels sample unseen, and must draw exactly what our sampler does.
    is_unseen = not (saw_draws or comparer.oracle.ignores_draws or choices.backend_name == "fused")
    if is_unseen and not all(case.passed for case in cases) and _could_be_draws(comparer, outcome):
        log.info("The backend may sample for itself, so it is checked where no edge is dropped.")
        thinned, seeds = _thinned(replace(workload, model=model), samples)
        with closing(local.make(thinned)) as again:
            on_thinned = Oracle(plain, stored_rows(thinned.features))
            comparer = comparer_for(again, thinned, on_thinned, own_tolerance)
            second = _run_cases(comparer, thinned, seeds, only_full_batch, is_thinned=True)
        if samples_for_itself := all(case.passed for case in second.cases):
            cases = second.cases
    if not given_tolerance and (fault := format_fault(choices, workload, backend, plain)):
        failed = {"agreeing": 0, "largest_error": 1, "passed": False, "problem": fault}
        cases = [*cases, CaseResult(name="number format", samples=1, **failed)]
    return VerifyResult(
        time=int(time.time()),
        system=describe_system(workload.device),
        backend=str(choices.backend_name),
        dtype=workload.dtype,
        tolerance=tolerance,
        gives_logits=all(batch.found.ndim == 2 for batch in outcome.batches),
        samples_for_itself=samples_for_itself,
        cases=cases,
        demo=choices.given.is_demo,
    )


def _run_cases(
    comparer: Comparer,
    workload: Workload,
    samples: np.ndarray,
    only_full_batch: bool,
    is_thinned: bool,
) -> _Outcome:
    sampler, report = workload.sampler, timed_progress("Verifying")
    sizes = workload.max_batchsize, comparer.backend.concurrency
    planned = batches_by_case(sampler.graph, sampler.seed_type, samples, *sizes, is_thinned)
    planned = {FULL: planned[FULL]} if only_full_batch else planned
    compared: dict[str, list[Comparison]] = {}
    malformed = []
    for number, (name, batches) in enumerate(planned.items()):
        try:
            compared[name] = comparer.compare(batches, at_once=name == OVERLAPPING)
        except MalformedAnswerError as error:
            failed = {"agreeing": 0, "largest_error": 1, "passed": False, "problem": str(error)}
            malformed.append(CaseResult(name=name, samples=len(batches[0]), **failed))
        report((number + 1) / len(planned))
    every = [batch for batches in compared.values() for batch in batches]
    classes = {int(each) for batch in every for each in batch.expected.argmax(1)}
    if len(classes) == 1 and any(batch.found.ndim == 1 for batch in every):
        log.warning("The model gives every sample one class, so classes alone prove little.")
    typical = typical_logit(every)
    cases = [summarised(name, each, typical, comparer.tolerance) for name, each in compared.items()]
    return _Outcome(cases + malformed, [] if malformed else every)


def _could_be_draws(comparer: Comparer, outcome: _Outcome) -> bool:
    """Says whether other draws of our own sampler are about as far off as the backend is."""
    other = replace(comparer.sampler, seed=comparer.sampler.seed ^ 1)
    theirs, ours = [], []
    for batch in outcome.batches:
        redrawn = comparer.oracle.logits(other.sample(batch.seeds), batch.places)
        theirs.append(errors(batch.found, batch.expected))
        ours.append(errors(redrawn if batch.found.ndim == 2 else redrawn.argmax(1), batch.expected))
    slack = comparer.tolerance * typical_logit(outcome.batches)
    found, usual = torch.cat(theirs), torch.cat(ours)
    # Classes are too coarse for their largest error to be compared.
    measures = ["mean", "max"] if outcome.batches[0].found.ndim == 2 else ["mean"]
    chance = 3 * usual.std().nan_to_num() / len(usual) ** 0.5
    figures = ([float(getattr(each, name)()) for each in (found, usual)] for name in measures)
    return all(a <= _DRAWS_MARGIN * b + float(chance) + slack for a, b in figures)


def _thinned(workload: Workload, samples: np.ndarray) -> tuple[Workload, np.ndarray]:
    """Makes a graph of some seeds' disjoint subgraphs, in which no right sampler drops an edge."""
    sampler = workload.sampler
    seeds = np.unique(samples[np.linspace(0, len(samples) - 1, _THINNED_SEEDS, dtype=np.int64)])
    part = NeighbourSampler(sampler.graph, sampler.seed_type, sampler.fanouts, True).sample(seeds)
    unsorted = part.as_graph()
    adjacency = {
        relation: compress([tuple(edges.edge_index())], unsorted.node_counts[relation.target])
        for relation, edges in unsorted.adjacency.items()
    }
    features = {
        name: workload.features[name].select(
            torch.from_numpy(ids) if len(ids) else torch.tensor([0])
        )
        for name, ids in part.nodes.items()
    }
    on_part = replace(sampler, graph=Graph(unsorted.node_counts, adjacency))
    return replace(workload, sampler=on_part, features=features, ranking=None), np.arange(
        len(seeds)
    )


def batches_by_case(
    graph: Graph,
    seed_type: str,
    samples: np.ndarray,
    max_batchsize: int,
    concurrency: int,
    only_samples: bool,
) -> dict[str, list[np.ndarray]]:
    """Hubs and isolated nodes may be any nodes of the seed type, unless `only_samples` is set."""
    rng, small = np.random.default_rng(0), min(max_batchsize, _SMALL_BATCH)

    def some(count: int) -> np.ndarray:
        return np.resize(rng.choice(samples, min(count, len(samples)), replace=False), count)

    count = graph.node_counts[seed_type]
    nodes = np.linspace(0, count - 1, min(count, _MAX_CANDIDATES), dtype=np.int64)
    nodes = samples if only_samples else nodes
    into_seeds = (edges for r, edges in graph.adjacency.items() if r.target == seed_type)
    degrees = [np.zeros_like(nodes), *(o[nodes + 1] - o[nodes] for o, _ in into_seeds)]
    # Taking the top nodes of each relation in turn also brings in the rare relations.
    hubs = np.stack([np.argsort(-each, kind="stable")[:small] for each in degrees[1:] or degrees])
    overlapping = [some(small) for _ in range(min(concurrency, _MAX_OVERLAPPING))]
    return {
        FULL: [some(max_batchsize)],
        "ragged": [some(max(1, min(max_batchsize - 1, 5 * max_batchsize // 8 | 1)))],
        "single": [some(1) for _ in range(_SINGLES)],
        "repeated seeds": [np.resize(some(_REPEATED_NODES), small)],
        "isolated nodes": [nodes[np.argsort(sum(degrees), kind="stable")[:small]]],
        "hubs": [nodes[hubs.T.reshape(-1)[:small]]],
    } | ({OVERLAPPING: overlapping} if concurrency > 1 else {})


def summarised(
    name: str, batches: list[Comparison], typical: float, tolerance: float
) -> CaseResult:
    batch = max(batches, key=lambda each: float(relative_errors(each, typical).max()))
    largest, row = relative_errors(batch, typical).max(0)
    error = min(float(largest), torch.finfo(torch.float32).max)  # JSON has no infinity
    worst = WorstSample(
        node=int(batch.seeds[place := int(batch.places[int(row)])]),
        place=place,
        batch_size=len(batch.seeds),
        expected_class=int(batch.expected[row].argmax()),
        found_class=int(classes_in(batch.found)[row]),
    )
    return CaseResult(
        name=name,
        samples=sum(len(each.places) for each in batches),
        agreeing=sum(int((classes_in(b.found) == b.expected.argmax(1)).sum()) for b in batches),
        largest_error=error,
        passed=error <= tolerance,
        worst=worst,
    )
