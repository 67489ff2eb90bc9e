"""Computes the scores and the recommendations that `predict` writes, a piece at a time."""

from collections.abc import Callable, Generator, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from rgat_bench.datasets.link_tasks import listed_ids, pairs_of, times_of_pairs
from rgat_bench.datasets.node_tables import NodeTable
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.look_ahead import unread_times
from rgat_bench.engine.resolve import Choices
from rgat_bench.errors import InputError
from rgat_bench.files.disk import require_space
from rgat_bench.graph.links import NO_TARGET, BestTargets, PairScores
from rgat_bench.records.progress import timed_progress
from rgat_bench.serving.pair_files import pairs_in
from rgat_bench.serving.seeds import Seeds
from rgat_bench.serving.settings import PredictSettings
from rgat_bench.serving.writing import Columns

Table = Callable[[Engine], Generator[Columns, None, None]]
_PIECE_ROWS = 1 << 18
_BYTES_PER_RECOMMENDATION = 8  # at the least


def require_room(settings: PredictSettings, size: int) -> None:
    file = settings.output.resolve()
    require_space(file.parent, size, str(file))


def pair_table(settings: PredictSettings, choices: Choices, own_ids: OwnIds) -> Table:
    """Without `--pairs`, it scores the graph's own. The first piece is checked at once."""
    relation = choices.links.relation
    tables = _pieces_of_pairs(settings, choices, own_ids)
    pieces = (Seeds.of(each, None, choices.dataset) for each in tables)
    if (first := next(pieces, None)) is None:
        raise InputError("--pairs has no pair")

    def table(engine: Engine) -> Generator[Columns, None, None]:
        for seeds in chain([first], pieces):
            pairs = seeds.ids.T
            rows = engine.answer(seeds.request(slice(None), PairScores()))
            yield {
                "source": own_ids.ids_of(pairs[0], relation.source),
                "target": own_ids.ids_of(pairs[1], relation.target),
                **seeds.time_column(slice(None)),
                **({"score": rows[:, 0]} if rows.shape[1] == 1 else {"output": rows}),
            }

    return table


def _pieces_of_pairs(
    settings: PredictSettings, choices: Choices, own_ids: OwnIds
) -> Iterator[NodeTable]:
    """Pairs' times are passed over only if the user says so, or the graph has none."""
    relation = choices.links.relation
    dataset = choices.dataset
    may_matter = not settings.times.time_attribute and unread_times(
        dataset, choices.inputs.encoders
    )
    reads_times = bool(dataset.clock or may_matter)
    if isinstance(settings.pairs, Path):
        return pairs_in(settings.pairs, relation, own_ids, _PIECE_ROWS, reads_times)
    times = None
    if settings.pairs:
        pairs = own_ids.pairs(settings.pairs.content, relation, "--pairs")
    elif relation in dataset.relations_with_pairs():
        pairs, _ = pairs_of(dataset, relation)
        times = times_of_pairs(dataset, relation, pairs.shape[1]) if reads_times else None
    else:
        raise InputError("the model scores links, so give --pairs or --recommend")
    spans = (slice(start, start + _PIECE_ROWS) for start in range(0, pairs.shape[1], _PIECE_ROWS))
    return (NodeTable(pairs.T[span], None if times is None else times[span]) for span in spans)


def recommendation_table(
    settings: PredictSettings, choices: Choices, own_ids: OwnIds, seeds: Seeds
) -> Table:
    sources = seeds.ids
    given = settings.recommending
    source, _, target = choices.links.relation
    if (candidates := listed_ids(given.candidates)) is not None:
        candidates = own_ids.nodes(candidates, target, "--candidates")
    count = own_ids.node_counts[target] if candidates is None else len(candidates)
    k = max(1, min(given.recommend or 1, count))
    wanted = BestTargets(k, given.include_known, candidates)
    require_room(settings, _BYTES_PER_RECOMMENDATION * len(sources) * k)

    def table(engine: Engine) -> Generator[Columns, None, None]:
        report = timed_progress("Recommending")
        size = engine.max_batchsize * (_PIECE_ROWS // k // engine.max_batchsize) or max(
            1, _PIECE_ROWS // k
        )
        for start in range(0, len(sources), size):
            ids = sources[span := slice(start, start + size)]
            best = engine.answer(seeds.request(span, wanted))
            rows, places = np.nonzero(best["target"] != NO_TARGET)
            yield {
                "source": own_ids.ids_of(ids[rows], source),
                **seeds.time_column(start + rows),
                "rank": places + 1,
                "target": own_ids.ids_of(best["target"][rows, places], target),
                "score": best["score"][rows, places],
            }
            report((start + len(ids)) / len(sources))

    return table
