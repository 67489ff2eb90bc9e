"""Makes a module that scores pairs look like one that gives a row for each node."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rgat_bench.errors import InputError, RunError
from rgat_bench.graph.topology import Relation
from rgat_bench.importing.calling import GIVEN_NODES
from rgat_bench.importing.links.gathering import Gathering
from rgat_bench.importing.links.ways import Call, Way

Score = Callable[[Tensor], Tensor]
"""Is the module's own call on one graph, for any pairs. It may be used only once."""
_Result = TypeVar("_Result")
_FEW_PAIRS = 3
_JOB: ContextVar[Callable[[Score], None] | None] = ContextVar("job", default=None)
_IS_INSIDE = ContextVar("is_inside", default=False)


class LinkForward:
    """Takes the place of the module's `forward`, and has no argument for the pairs."""

    def __init__(
        self, module: nn.Module, way: Way, relation: Relation, output_place: int | None
    ) -> None:
        self._module = module
        self._way = way
        self._relation = relation
        self._output_place = output_place or 0
        self._earlier = vars(module).get("forward")
        self._parameters = [
            each.replace(annotation=each.empty)
            for each in way.signature(module).parameters.values()
        ]
        self.is_split = False
        """If so, the rows are the encoder's. Otherwise each source's is the score of one pair."""
        self.method = f"{way} on {relation}"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature(self._parameters)

    def __call__(self, *arguments: object, **named: object) -> object:
        entry = self._earlier or partial(type(self._module).forward, self._module)
        if _IS_INSIDE.get():  # a method calls the module's own `forward`
            return entry(*arguments, **named)
        score = partial(self._scores, Call(self._module, entry, arguments, named, self._relation))
        job = _JOB.get()
        if self.is_split and not job:
            gathering = Gathering(self._relation, _FEW_PAIRS)
            gathering.run(score)
            return gathering.rows_by_type()
        source, _, target = self._relation
        sources, targets = (len(GIVEN_NODES.get()[each]) for each in (source, target))
        if job:
            job(score)
            return {each: torch.zeros(len(GIVEN_NODES.get()[each]), 1) for each in (source, target)}
        places = torch.arange(sources + _FEW_PAIRS)  # so that a row for each node will not pass
        return {source: score(torch.stack([places % sources, (places + 1) % targets]))[:sources]}

    def _scores(self, call: Call, pairs: Tensor) -> Tensor:
        device = getattr(GIVEN_NODES.get()[self._relation.source], "device", "cpu")
        token = _IS_INSIDE.set(True)
        try:
            scores: Any = self._way.scores(call, pairs.to(device))
        finally:
            _IS_INSIDE.reset(token)
        if isinstance(scores, Mapping):
            scores = scores.get(tuple(self._relation), tuple(scores.values()))
        if isinstance(scores, tuple | list) and self._output_place < len(scores):
            scores = scores[self._output_place]
        count = pairs.shape[1]
        if not (isinstance(scores, Tensor) and scores.ndim in (1, 2) and len(scores) == count):
            found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise InputError(
                f"the model must return a score, or a row of them, for each pair; for {count:,} "
                f"pairs it returns {found}"
            )
        return scores


def during(run: Callable[[], object], job: Callable[[Score], _Result]) -> _Result:
    """Has `run` call the module, which then does the job in place of giving its rows."""
    results: list[_Result] = []
    token = _JOB.set(lambda score: results.append(job(score)))
    try:
        run()
    finally:
        _JOB.reset(token)
    if not results:
        raise RunError("the backend has not called the module, so it cannot score pairs")
    return results[0]
