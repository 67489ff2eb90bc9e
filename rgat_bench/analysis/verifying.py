"""Checks a backend on the batches where backends tend to go wrong, however it samples."""

import time
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.analysis.verify_result import CaseResult, VerifyResult, WorstSample
from rgat_bench.analysis.verifying_links import link_cases
from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.registry import HTTP_BACKEND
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
from rgat_bench.engine.checking.oracle import (
    Oracle,
    oracle_for,
    stored_rows,
    thorough_oracle,
)
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.inputs import open_inputs
from rgat_bench.engine.local_backend import LocalBackend
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.errors import InputError
from rgat_bench.graph.formats import TOLERANCES
from rgat_bench.graph.scoring import Kind
from rgat_bench.graph.source import evenly_spaced
from rgat_bench.graph.telling import telling_seeds
from rgat_bench.graph.topology import Graph
from rgat_bench.host.hardware import describe_system
from rgat_bench.models.base import Model
from rgat_bench.records.progress import log, timed_progress
from rgat_bench.sampling.sampler import NeighbourSampler

_ON_STORED_ROWS = "on the stored rows"
_THINNED_SEEDS = 48
_DRAWS_MARGIN = 2  # a backend's own draws may be this many times as far off as ours are
FULL, OVERLAPPING = "full", "overlapping"
_SMALL_BATCH = 16
_SINGLES = 4
_REPEATED_NODES = 3
_MAX_OVERLAPPING = 4
_MAX_CANDIDATES = 1_000_000  # degrees are looked up for this many evenly spaced nodes


class _Outcome(NamedTuple):
    comparer: Comparer
    cases: list[CaseResult]
    batches: list[Comparison]

    @property
    def passed(self) -> bool:
        return all(case.passed for case in self.cases)


class _Trial(NamedTuple):
    """Runs the cases on one backend, against any oracle."""

    backend: Backend
    workload: Workload
    samples: np.ndarray
    kind: Kind
    only_full_batch: bool
    is_thinned: bool = False

    def run(self, oracle: Oracle, tolerance: float) -> _Outcome:
        comparer = comparer_for(self.backend, self.workload, oracle, tolerance)
        sampler = self.workload.sampler
        report = timed_progress("Verifying")
        sizes = self.workload.max_batchsize, self.backend.concurrency
        planned = batches_by_case(
            sampler.graph, sampler.seed_type, self.samples, *sizes, self.is_thinned
        )
        planned = {FULL: planned[FULL]} if self.only_full_batch else planned
        compared: dict[str, list[Comparison]] = {}
        malformed = []
        for number, (name, batches) in enumerate(planned.items()):
            try:
                compared[name] = comparer.compare(batches, at_once=name == OVERLAPPING)
            except MalformedAnswerError as error:
                malformed.append(_failed(name, len(batches[0]), str(error)))
            report((number + 1) / len(planned))
        every = [batch for batches in compared.values() for batch in batches]
        classes = {int(each) for batch in every for each in batch.expected.argmax(1)}
        if len(classes) == 1 and any(batch.found.ndim == 1 for batch in every):
            log.warning("The model gives every sample one class, so classes alone prove little.")
        typical = typical_logit(every)
        cases = [
            summarised(name, each, typical, tolerance, self.kind) for name, each in compared.items()
        ]
        return _Outcome(comparer, cases + malformed, [] if malformed else every)


def verify_engine(
    settings: EngineSettings, tolerance: float | None, only_full_batch: bool
) -> VerifyResult:
    """Runs in a process of its own. What opening would refuse becomes a failed case."""
    if settings.backend.backend == HTTP_BACKEND and not (settings.has_weights or settings.is_demo):
        raise InputError("to verify an endpoint, give the model that it serves, as to `serve`")
    if settings.backend.backend == HTTP_BACKEND and settings.asks_for_links:
        raise InputError("an endpoint's links can be scored by --accuracy, but not verified")
    with closing(Engine(resolve(settings, owns_process=True), is_checked=False)) as engine:
        return engine.call(_verify_task, tolerance, only_full_batch)


def _verify_task(
    local: LocalBackend, tolerance: float | None, only_full_batch: bool
) -> VerifyResult:
    """For links it checks each end's encoder, and then their scores."""
    choices = local.choices
    task = choices.dataset.task
    if not task.wanted:
        model = open_inputs(choices.given).model  # the backend may have freed the run's own
        kind = choices.scoring().kind
        return _verify_backend(local, model, task.samples, kind, tolerance, only_full_batch)
    cases = []
    for node_type, encoder in local.links.encoders.items():
        own = encoder.local
        nodes = evenly_spaced(own.choices.node_count, _MAX_CANDIDATES)
        result = _verify_backend(
            own, own.choices.model, nodes, "regression", tolerance, only_full_batch
        )
        cases += [
            case.model_copy(update={"name": f"{node_type}: {case.name}"}) for case in result.cases
        ]
    cases = cases if choices.links.decoder else []  # such a module's rows are only stand-ins
    return result.model_copy(update={"cases": [*cases, *link_cases(local, result.tolerance)]})


def _verify_backend(
    local: LocalBackend,
    model: Model,
    samples: np.ndarray,
    kind: Kind,
    given_tolerance: float | None,
    only_full_batch: bool,
) -> VerifyResult:
    choices = local.choices
    workload = local.workload
    backend = local.backend
    dataset = choices.dataset
    tolerance = given_tolerance or tolerance_for(choices)
    own_tolerance = given_tolerance or TOLERANCES[workload.dtype]
    plain = model.as_oracle(dataset)
    trial = _Trial(backend, workload, samples, kind, only_full_batch)
    outcome = trial.run(thorough_oracle(plain, dataset), tolerance)
    if model.weights_digest and not outcome.passed:
        # A module's own rounding may exceed the tolerance, and its own answer is right too.
        second = trial.run(thorough_oracle(model, dataset), tolerance)
        outcome = second if second.passed else outcome
    if own_tolerance < tolerance and outcome.batches:
        # The rounding of the rows would hide a smaller fault in the backend's own arithmetic.
        second = trial.run(
            oracle_for(plain, dataset, stored_rows(workload.features)), own_tolerance
        )
        worst = max(second.cases, key=lambda case: (not case.passed, case.largest_error))
        outcome = second._replace(
            cases=[*outcome.cases, worst.model_copy(update={"name": _ON_STORED_ROWS})]
        )
    cases = outcome.cases
    samples_for_itself = False
    # Our own kernels sample unseen, and must draw exactly what our sampler does.
    may_draw = choices.backend_name != "fused" and not dataset.clock
    if not outcome.passed and may_draw and _could_be_draws(outcome):
        log.info("The backend may sample for itself, so it is checked where no edge is dropped.")
        thinned, seeds = _thinned(replace(workload, model=model), trial.samples)
        with closing(local.make(thinned)) as again:
            on_thinned = _Trial(again, thinned, seeds, kind, only_full_batch, is_thinned=True)
            second = on_thinned.run(Oracle(plain, stored_rows(thinned.features)), own_tolerance)
        if samples_for_itself := second.passed:
            cases = second.cases
    if not given_tolerance and (fault := format_fault(choices, workload, backend, plain)):
        cases = [*cases, _failed("number format", 1, fault)]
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
        task=kind,
    )


def _failed(name: str, samples: int, problem: str) -> CaseResult:
    return CaseResult(
        name=name, samples=samples, agreeing=0, largest_error=1, passed=False, problem=problem
    )


def _could_be_draws(outcome: _Outcome) -> bool:
    """Says whether the backend drew unseen, and other draws of ours are about as far off."""
    comparer = outcome.comparer
    if comparer.oracle.ignores_draws or all(batch.saw_draws for batch in outcome.batches):
        return False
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
    features = {
        name: workload.features[name].select(
            torch.from_numpy(ids) if len(ids) else torch.tensor([0])
        )
        for name, ids in part.nodes.items()
    }
    on_part = replace(sampler, graph=part.as_graph().in_order())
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
    rng = np.random.default_rng(0)
    small = min(max_batchsize, _SMALL_BATCH)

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
    telling = nodes[:small] if only_samples else telling_seeds(graph, seed_type)
    return {
        FULL: [some(max_batchsize)],
        "ragged": [some(max(1, min(max_batchsize - 1, 5 * max_batchsize // 8 | 1)))],
        "single": [some(1) for _ in range(_SINGLES)],
        "repeated seeds": [np.resize(some(_REPEATED_NODES), small)],
        "isolated nodes": [nodes[np.argsort(sum(degrees), kind="stable")[:small]]],
        "hubs": [nodes[hubs.T.reshape(-1)[:small]]],
        "every relation": np.split(telling, range(small, len(telling), small)),
    } | ({OVERLAPPING: overlapping} if concurrency > 1 else {})


def summarised(
    name: str, batches: list[Comparison], typical: float, tolerance: float, kind: Kind = "classes"
) -> CaseResult:
    def agreeing(batch: Comparison) -> Tensor:
        if kind == "classes" or batch.found.ndim == 1:
            return classes_in(batch.found) == batch.expected.argmax(1)
        if kind == "yes or no":
            return ((batch.found > 0) == (batch.expected > 0)).all(1)
        return relative_errors(batch, typical) <= tolerance

    batch = max(batches, key=lambda each: float(relative_errors(each, typical).max()))
    largest, row = relative_errors(batch, typical).max(0)
    error = min(float(largest), torch.finfo(torch.float32).max)  # JSON has no infinity
    worst = WorstSample(
        node=int(batch.seeds[place := int(batch.places[int(row)])]),
        place=place,
        batch_size=len(batch.seeds),
        expected_class=int(batch.expected[row].argmax()) if kind == "classes" else None,
        found_class=int(classes_in(batch.found)[row]) if kind == "classes" else None,
    )
    return CaseResult(
        name=name,
        samples=sum(len(each.places) for each in batches),
        agreeing=sum(int(agreeing(each).sum()) for each in batches),
        largest_error=error,
        passed=error <= tolerance,
        worst=worst,
    )
