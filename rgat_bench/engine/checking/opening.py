"""Checks, when an engine opens, that its number formats and its device give the model's answers.

Formats are not checked on IGBH, whose rows are embeddings, and which MLPerf's accuracy run judges.
Any other table may have a column, or a model a layer, that rounding destroys.
"""

import numpy as np
import torch

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.registry import BUILT_IN, NULL_BACKEND
from rgat_bench.engine.checking.comparing import (
    Comparison,
    classes_in,
    comparer_for,
    moments_to_try,
    relative_errors,
    typical_logit,
)
from rgat_bench.engine.checking.kernels import require_agreement
from rgat_bench.engine.checking.oracle import Oracle, given_rows, oracle_for, stored_rows
from rgat_bench.engine.local_backend import LocalBackend
from rgat_bench.engine.resolve import Choices
from rgat_bench.errors import InputError
from rgat_bench.graph.balancing import PlainView
from rgat_bench.graph.features import RowReader, array_reader, differs_from_fp32
from rgat_bench.graph.formats import TOLERANCES
from rgat_bench.graph.source import GraphSource, evenly_spaced
from rgat_bench.graph.tasks import NO_LABEL, NodeTask
from rgat_bench.models.base import WHOLE_GRAPH, Model
from rgat_bench.sampling.sampler import NeighbourSampler

_SAMPLES, _MAX_BATCHES = 1024, 64
_MAX_SHARE_BEYOND_TOLERANCE = 0.01
_MAX_SHARE_OF_SPREAD = 0.3
_KEPT_ACCURACY = 0.99  # as MLPerf asks of R-GAT


def tolerance_for(choices: Choices) -> float:
    """Converting the features counts too, since answers are judged from the user's own."""
    stored = choices.source.feature_dtype if choices.source.is_converted else "fp32"
    return max(TOLERANCES[choices.config.dtype], TOLERANCES[stored])


def check_answers(local: LocalBackend) -> None:
    choices = local.choices
    if choices.compiles_for_the_device:
        require_agreement(choices, local.workload, local.backend, tolerance_for(choices))
    if fault := format_fault(choices, local.workload, local.backend):
        raise InputError(fault)


def format_fault(
    choices: Choices, workload: Workload, backend: Backend, plain: Model | None = None
) -> str | None:
    """Says what the formats do to the answers, if it is more than their tolerance allows."""
    dataset = choices.source
    dtype = choices.config.dtype
    is_timing_only = choices.given.model.random_weights or choices.backend_name == NULL_BACKEND
    is_narrow = dtype != "fp32" or dataset.is_converted or dataset.witnesses()
    if dataset.is_igbh or is_timing_only or not is_narrow:
        return None
    plain = plain or choices.model.as_oracle(dataset)
    seeds = evenly_spaced(dataset.node_counts[workload.sampler.seed_type], _SAMPLES)
    damage = _damage_in_store(plain, dataset, workload, seeds)
    try:
        damage = damage or _damage(choices, workload, backend, plain, seeds)
    except RuntimeError as error:  # a module may insist on its own types of number
        damage = f"the model fails, with {str(error).partition(chr(10))[0]}"
    if not damage:
        return None
    given = {dataset.example_rows(name).dtype for name in dataset.schema.widths}
    kinds = [str(each).removeprefix("torch.") for each in given if differs_from_fp32(each)]
    formats = " and ".join(dict.fromkeys(f for f in (dataset.feature_dtype, dtype) if f != "fp32"))
    features = f"{' and '.join(sorted(kinds))} features" if kinds else "features"
    return (
        f"{formats} cannot hold this model's answers on these {features}: {damage}; give a wider "
        "--dtype and --feature-dtype"
    )


def _damage(
    choices: Choices, workload: Workload, backend: Backend, plain: Model, seeds: np.ndarray
) -> str | None:
    """A plug-in's own arithmetic is for `verify` to judge, so here only its rows are."""
    dataset = choices.source
    size = workload.max_batchsize
    oracle = oracle_for(plain, dataset, given_rows(dataset))
    if choices.backend_name not in BUILT_IN:
        if any(isinstance(table, PlainView) for table in workload.features.values()):
            backend.predict(seeds[:1])  # shows which form of the rows it reads
        on_stored = oracle_for(plain, dataset, stored_rows(workload.features))
        batches = [_compared(on_stored, oracle, workload.sampler, seeds)]
    else:
        most = size * (1 if plain.plan == WHOLE_GRAPH else _MAX_BATCHES)
        seeds = seeds[evenly_spaced(len(seeds), most)]
        comparer = comparer_for(backend, workload, oracle, tolerance_for(choices))
        batches = comparer.compare(np.split(seeds, range(size, len(seeds), size)), at_once=False)
    task = choices.dataset.task
    is_by_node = not task.wanted and task.samples is task.query_nodes
    is_labelled = is_by_node and task.node_type == workload.sampler.seed_type
    return _described(batches, tolerance_for(choices), task if is_labelled else None)


def _damage_in_store(
    plain: Model, dataset: GraphSource, workload: Workload, seeds: np.ndarray
) -> str | None:
    """A converted store has only a few rows as they were given, so those stand for all."""
    if not (witnesses := dataset.witnesses()):
        return None

    def repeating(read: RowReader, ids: np.ndarray) -> RowReader:
        return lambda nodes: read(ids[nodes % len(ids)])

    given, stored = {}, {}
    for name, (ids, rows) in witnesses.items():
        given[name] = repeating(array_reader(rows.numpy()), np.arange(len(ids)))
        stored[name] = repeating(dataset.features[name].reader(), ids)
    found, expected = (oracle_for(plain, dataset, rows) for rows in (stored, given))
    batch = _compared(found, expected, workload.sampler, seeds)
    return _described([batch], TOLERANCES[dataset.feature_dtype], None)


def _compared(
    found: Oracle, expected: Oracle, given: NeighbourSampler, seeds: np.ndarray
) -> Comparison:
    is_disjoint = given.disjoint and bool(given.graph.clock)
    sampler = NeighbourSampler(given.graph, given.seed_type, given.fanouts, is_disjoint)
    subgraph = sampler.sample(seeds, times=moments_to_try(sampler, seeds))
    places = expected.places_to_compare(subgraph)
    theirs, ours = (oracle.logits(subgraph, places) for oracle in (found, expected))
    return Comparison(seeds, places, theirs, ours, saw_draws=True)


def _share_of_spread(batches: list[Comparison]) -> float:
    """An output such as a year lies far from zero, where a small relative error erases it."""
    found = torch.cat([batch.found for batch in batches])
    expected = torch.cat([batch.expected for batch in batches])
    if found.ndim == 1:
        return 0
    is_finite = (expected - found).isfinite().all(1)
    found, expected = found[is_finite], expected[is_finite]
    spread = float((expected - expected.mean(0)).norm())
    return float((found - expected).norm()) / spread if spread > 1e-6 * expected.norm() else 0


def _described(
    batches: list[Comparison], tolerance: float, labelled: NodeTask | None
) -> str | None:
    typical = typical_logit(batches)
    # A sample whose own logits are not finite shows nothing about the format.
    errors = torch.cat([relative_errors(b, typical)[~b.expected.isnan().any(1)] for b in batches])
    if (beyond := int((errors > tolerance).sum())) > _MAX_SHARE_BEYOND_TOLERANCE * len(errors):
        share = f"{tolerance:.0%} of their largest logit"
        return f"{beyond:,} of {len(errors):,} samples are off by more than {share}"
    if (noise := _share_of_spread(batches)) > _MAX_SHARE_OF_SPREAD:
        return f"the error is {noise:.0%} of how much the outputs differ between samples"
    if not labelled:
        return None
    labels = labelled.labels_of(np.concatenate([batch.seeds[batch.places] for batch in batches]))
    before = torch.cat([batch.expected.argmax(1) for batch in batches]).numpy() == labels
    after = torch.cat([classes_in(batch.found) for batch in batches]).numpy() == labels
    # Near ties fall either way. This allows three standard deviations of that.
    chance = 3 * np.sqrt((before != after).sum())
    if after.sum() + chance >= _KEPT_ACCURACY * before.sum():
        return None
    count = (labels != NO_LABEL).sum()
    first, second = before.sum() / count, after.sum() / count
    return f"on {count:,} samples, accuracy falls from {first:.1%} to {second:.1%}"
