"""Runs every case on a backend, and has a second way to check one that samples for itself."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.graph.topology import Graph, compress
from rgat_bench.progress import log, timed_progress
from rgat_bench.runtime.hardware import describe_system
from rgat_bench.runtime.inputs import open_inputs
from rgat_bench.runtime.resolve import ResolvedRun
from rgat_bench.runtime.verification.cases import FULL, OVERLAPPING, batches_by_case
from rgat_bench.runtime.verification.comparing import (
    Comparer,
    Comparison,
    MalformedAnswerError,
    comparer_for,
    errors,
    summarised,
    typical_logit,
)
from rgat_bench.runtime.verification.formats import format_fault, tolerance_for
from rgat_bench.runtime.verification.oracle import Oracle, given_rows, oracle_for, stored_rows
from rgat_bench.runtime.verification.result import TOLERANCES, CaseResult, VerifyResult
from rgat_bench.sampling.sampler import NeighbourSampler

_ON_STORED_ROWS = "on the stored rows"
_THINNED_SEEDS = 48
_DRAWS_MARGIN = 2  # a backend's own draws may be this many times as far off as ours are


class _Outcome(NamedTuple):
    cases: list[CaseResult]
    batches: list[Comparison]


def verify_backend(
    run: ResolvedRun,
    workload: Workload,
    backend: Backend,
    make: Callable[[Workload], Backend],
    given_tolerance: float | None,
    only_full_batch: bool,
) -> VerifyResult:
    dataset, samples = run.dataset, run.dataset.query_nodes
    tolerance = given_tolerance or tolerance_for(run)
    own_tolerance = given_tolerance or TOLERANCES[workload.dtype]
    model = open_inputs(run.given).model  # the backend may have freed the run's own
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
    is_unseen = not (saw_draws or comparer.oracle.ignores_draws)
    if is_unseen and not all(case.passed for case in cases) and _could_be_draws(comparer, outcome):
        log.info("The backend may sample for itself, so it is checked where no edge is dropped.")
        thinned, seeds = _thinned(replace(workload, model=model), samples)
        with closing(make(replace(thinned, features=dict(thinned.features)))) as again:
            on_thinned = Oracle(plain, stored_rows(thinned.features))
            comparer = comparer_for(again, thinned, on_thinned, own_tolerance)
            second = _run_cases(comparer, thinned, seeds, only_full_batch, is_thinned=True)
        if samples_for_itself := all(case.passed for case in second.cases):
            cases = second.cases
    if not given_tolerance and (fault := format_fault(run, workload, backend, plain)):
        failed = {"agreeing": 0, "largest_error": 1, "passed": False, "problem": fault}
        cases = [*cases, CaseResult(name="number format", samples=1, **failed)]
    return VerifyResult(
        time=int(time.time()),
        system=describe_system(workload.device),
        backend=str(run.backend_name),
        dtype=workload.dtype,
        tolerance=tolerance,
        gives_logits=all(batch.found.ndim == 2 for batch in outcome.batches),
        samples_for_itself=samples_for_itself,
        cases=cases,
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
