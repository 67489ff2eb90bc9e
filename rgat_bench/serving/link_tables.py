"""Computes the scores and the recommendations that `predict` writes, a piece at a time."""

from collections.abc import Callable, Generator, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from rgat_bench.datasets.link_tasks import listed_ids, pairs_of
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.requests import Request
from rgat_bench.engine.resolve import Choices
from rgat_bench.errors import InputError
from rgat_bench.files.disk import require_space
from rgat_bench.graph.links import NO_TARGET, BestTargets, PairScores
from rgat_bench.records.progress import timed_progress
from rgat_bench.serving.pair_files import pairs_in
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
    pieces = _pieces_of_pairs(settings, choices, own_ids)
    if (first := next(pieces, None)) is None:
        raise InputError("--pairs has no pair")

    def table(engine: Engine) -> Generator[Columns, None, None]:
        for pairs in chain([first], pieces):
            rows = engine.answer(Request(pairs.T, wanted=PairScores()))
            yield {
                "source": own_ids.ids_of(pairs[0], relation.source),
                "target": own_ids.ids_of(pairs[1], relation.target),
                **({"score": rows[:, 0]} if rows.shape[1] == 1 else {"output": rows}),
            }

    return table


def _pieces_of_pairs(
    settings: PredictSettings, choices: Choices, own_ids: OwnIds
) -> Iterator[np.ndarray]:
    relation = choices.links.relation
    if isinstance(settings.pairs, Path):
        return pairs_in(settings.pairs, relation, own_ids, _PIECE_ROWS)
    if settings.pairs:
        pairs = own_ids.pairs(settings.pairs.content, relation, "--pairs")
    elif relation in choices.dataset.relations_with_pairs():
        pairs, _ = pairs_of(choices.dataset, relation)
    else:
        raise InputError("the model scores links, so give --pairs or --recommend")
    return (
        pairs[:, start : start + _PIECE_ROWS] for start in range(0, pairs.shape[1], _PIECE_ROWS)
    )


def recommendation_table(
    settings: PredictSettings, choices: Choices, own_ids: OwnIds, sources: np.ndarray
) -> Table:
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
            best = engine.answer(Request(ids := sources[start : start + size], wanted=wanted))
            rows, places = np.nonzero(best["target"] != NO_TARGET)
            yield {
                "source": own_ids.ids_of(ids[rows], source),
                "rank": places + 1,
                "target": own_ids.ids_of(best["target"][rows, places], target),
                "score": best["score"][rows, places],
            }
            report((start + len(ids)) / len(sources))

    return table
