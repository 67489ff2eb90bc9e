"""Imports a module that scores pairs. It is split only if that is seen to give its own scores."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rgat_bench.errors import InputError
from rgat_bench.files.arrays import as_array
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.links import PAIRS
from rgat_bench.graph.topology import Relation
from rgat_bench.importing.calling import GIVEN_NODES, Caller, ModuleError
from rgat_bench.importing.fitting import CallOptions, Fit, fit_module
from rgat_bench.importing.importer import import_module
from rgat_bench.importing.links.forward import LinkForward, Score, during
from rgat_bench.importing.links.gathering import Gathering
from rgat_bench.importing.links.ways import Way
from rgat_bench.importing.probes import agree
from rgat_bench.importing.whole_graph import WholeGraph
from rgat_bench.links.decoder import Decoder
from rgat_bench.links.recording import RECORDED_PAIRS, Recorder, UnsplitError
from rgat_bench.models.links import Links
from rgat_bench.options.pickling import copied

_PROBE_NODES = 23, 41
_CHECKED_PAIRS = 57
_Run = Callable[[], object]


@torch.no_grad()
def import_links(
    module: nn.Module,
    ways: Sequence[Way],
    relation: Relation,
    dataset: Dataset,
    fanouts: tuple[int, ...] | None,
    options: CallOptions,
) -> Links:
    """Leaves the module as it is, and works on copies."""
    inputs = {name: given for name, given in (options.inputs or {}).items() if given != PAIRS}
    own_options = CallOptions(inputs=inputs, node_type=relation.source)
    fit = _first_fit(module, ways, relation, dataset, own_options, options.output_place)
    module = copied(fit.caller.module)
    try:
        decoder = _confirmed_decoder(fit, relation, dataset)
    except UnsplitError as error:
        reason = f"forward cannot be split into an encoder and a decoder: {error}"
        plan = import_module(module, dataset, fanouts, own_options._replace(whole_graph=reason))
        return Links(relation, {relation.source: plan}, None, fit.outputs, _own_scores)
    vars(module)["forward"].is_split = True
    encoders = {relation.source: import_module(module, dataset, fanouts, own_options)}
    if relation.target not in encoders:
        encoders[relation.target] = encoders[relation.source].for_type(relation.target, dataset)
    return Links(relation, encoders, decoder, decoder.outputs, _own_scores)


def _own_scores(pairs: np.ndarray, run: _Run) -> np.ndarray:
    scores = during(run, lambda score: score(torch.tensor(pairs.T).contiguous()))
    return as_array(scores).reshape(len(pairs), -1).astype(np.float32)


def _first_fit(
    module: nn.Module,
    ways: Sequence[Way],
    relation: Relation,
    dataset: Dataset,
    options: CallOptions,
    output_place: int | None,
) -> Fit:
    """Tries every way on a small graph before it tries any on the whole one."""
    errors = []
    for tries_whole_graph in (False, True):
        for way in ways:
            own = copied(module)
            own.forward = LinkForward(own, way, relation, output_place)
            try:
                return fit_module(
                    own, dataset, options._replace(tries_whole_graph=tries_whole_graph)
                )
            except InputError as error:
                errors.append(error)
    raise errors[len(ways)]


def _confirmed_decoder(fit: Fit, relation: Relation, dataset: Dataset) -> Decoder:
    """Whatever else of the graph the decoder read would be a constant that differs by graph."""
    first, second = _two_graphs(fit, dataset)
    try:
        decoder, _ = during(first, partial(_recorded, relation))
        again, tables = during(second, partial(_recorded, relation))
    except ModuleError as error:
        is_explained = isinstance(error.cause, UnsplitError)
        raise error.cause if is_explained else UnsplitError(str(error)) from None
    if not decoder.is_the_same_as(again):
        raise UnsplitError("its decoder reads more of the graph than a pair's two rows")
    generator = torch.Generator().manual_seed(0)
    ends = [torch.randint(len(each), (_CHECKED_PAIRS,), generator=generator) for each in tables]
    rows = [table[ids].float() for table, ids in zip(tables, ends, strict=True)]
    expected = torch.from_numpy(_own_scores(torch.stack(ends, 1).numpy(), second))
    try:
        alone = torch.cat([decoder(a[None], b[None]) for a, b in zip(*rows, strict=True)])
        is_right = agree(decoder(*rows), expected) and agree(alone, expected)
    except RuntimeError:
        is_right = False
    if not is_right:
        raise UnsplitError("a pair's score depends on more than its own two rows")
    return decoder


def _recorded(relation: Relation, score: Score) -> tuple[Decoder, list[Tensor]]:
    """Also returns the encoder's rows for the sources and for the targets."""
    with Recorder() as recorder:
        gathering = Gathering(relation, RECORDED_PAIRS, recorder)
        scores = gathering.run(score)
    by_type = gathering.rows_by_type()
    tables = [by_type[relation.source], by_type[relation.target]]
    for node_type, table in by_type.items():
        if len(table) != len(GIVEN_NODES.get()[node_type]):
            raise UnsplitError(f"it reads a table that has no row for each {node_type}")
    return recorder.decoder(scores, (tables[0].shape[1], tables[1].shape[1])), tables


def _two_graphs(fit: Fit, dataset: Dataset) -> Iterator[_Run]:
    """Yields two functions, each of which calls a fresh copy of the module on its own graph."""
    caller: Caller = fit.caller
    if not fit.needs_whole_graph:
        for nodes in _PROBE_NODES:
            yield partial(lambda probe: caller.converted().on(probe), caller.probe(dataset, nodes))
        return
    whole = WholeGraph(dataset, fit.needs_whole_graph, caller.attributes)
    rows = whole.readers_of(dataset)
    backwards = {name: partial(lambda read, ids: read(ids).flip(0), r) for name, r in rows.items()}
    for readers in (backwards, rows):
        yield partial(lambda readers: whole.output(caller.converted(), readers), readers)
