"""Turns a request's tensors into what the engine is asked, and its answer into tensors."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.datasets.link_tasks import listed_ids
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.endpoints.protocol import (
    CANDIDATES,
    IDS,
    INCLUDE_KNOWN,
    OUTPUT,
    PAIRS,
    TARGETS,
    TEXT,
    TIME,
    InferRequest,
    K,
)
from rgat_bench.engine.changes import Checked, NewRows
from rgat_bench.engine.requests import Request
from rgat_bench.engine.resolve import Choices
from rgat_bench.errors import InputError, RunError, quoted
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.links import NO_TARGET, BestTargets, PairScores
from rgat_bench.models.base import Model
from rgat_bench.models.links import ONLY_SCORES, Links
from rgat_bench.serving.new_parts import Described, NewPartsReader, ends_in, numbers_in
from rgat_bench.serving.settings import ServeSettings

_NODE_TYPE, _ROWS = "node_type", "rows"
_RECOMMENDED = TARGETS, "scores", "counts"
_LOWEST = np.finfo(np.float32).min
_BYTES_PER_PLACE = 64  # a target may be text
Tensors = Mapping[str, np.ndarray]


def _as_output(rows: np.ndarray) -> Tensors:
    if rows.dtype != "float32" or rows.ndim != 2:
        raise RunError("the backend gives classes, and not outputs")
    return {OUTPUT: rows}


class Question(NamedTuple):
    request: Request
    row_bytes: int
    """The answer takes about this much for each id."""
    output_names: tuple[str, ...] = (OUTPUT,)
    outputs: Callable[[np.ndarray], Tensors] = _as_output


class Update(NamedTuple):
    change: Checked | None
    new_rows: NewRows | None


class QuestionReader:
    def __init__(self, choices: Choices, settings: ServeSettings) -> None:
        dataset = choices.dataset
        self._choices = choices
        self._clock = dataset.clock
        self.first_ids = OwnIds(dataset, settings.ids.id_attribute, dataset.node_counts)
        """Lacks the nodes that updates add."""
        self.first_ids.prepare_to_read()
        self._new_parts = NewPartsReader(choices, self.first_ids, settings.max_ids)
        self.shape = self._new_parts.shape
        self._links = links if isinstance(links := choices.inputs.links, Links) else None
        self._gives_only_scores = choices.inputs.gives_only_scores
        self.usual_type = choices.model.schema.seed_type
        self._include_known = settings.recommending.include_known
        self.usual_candidates = None
        if (listed := listed_ids(settings.recommending.candidates)) is not None:
            target = choices.links.relation.target
            self.usual_candidates = self.first_ids.nodes(listed, target, "--candidates")
        self._known_inputs = dict.fromkeys(name for name, _, _ in self._inputs())

    def tensors(self) -> dict[str, list[dict[str, Any]]]:
        """Returns the inputs and outputs of the model's metadata."""
        keys = "name", "datatype", "shape"
        sides = {"inputs": self._inputs(), "outputs": self._outputs()}
        return {
            side: [dict(zip(keys, t, strict=True)) for t in each] for side, each in sides.items()
        }

    def node_type_in(self, inputs: Tensors) -> str:
        """Names the type whose outputs are asked for."""
        if _NODE_TYPE not in inputs:
            return self.usual_type
        node_type = _only_value(inputs, _NODE_TYPE, "O", "text")
        if node_type not in self.first_ids.node_counts:
            known = ", ".join(self.first_ids.node_counts)
            raise InputError(f"the graph has no node type {quoted(node_type)}, only {known}")
        _refuse(inputs, [PAIRS, K], f"another {_NODE_TYPE}; --link sets the types of a link's ends")
        return node_type

    def read(self, asked: InferRequest, model: Model, own_ids: OwnIds) -> Question:
        """Takes the model of `node_type_in`, and the engine's latest ids."""
        inputs = asked.inputs
        if not inputs.keys() <= self._known_inputs.keys():
            self._refuse_unknown(next(name for name in inputs if name not in self._known_inputs))
        checked = self._new_parts.read(inputs, asked.add_reverse, own_ids)
        question = self._question(inputs, model, *checked or (None, own_ids))
        if self._clock and TIME in inputs:
            question.request.times = self._clock.asked(inputs[TIME], len(question.request.ids))
        return question

    def read_update(self, asked: InferRequest, own_ids: OwnIds) -> Update:
        """The nodes that lose edges or get other rows must exist before the update."""
        inputs = asked.inputs
        known = [*self._new_parts.inputs, IDS, _ROWS, _NODE_TYPE]
        if unknown := inputs.keys() - {*known}:
            name = min(unknown)
            may_be_times = name.startswith("new_attributes") and not self._clock
            advice = "; times need a server with --time-attribute" if may_be_times else ""
            raise InputError(
                f"an update has no input {quoted(name)}, only {', '.join(known)}{advice}"
            )
        new_rows = None
        if inputs.keys() & {IDS, _ROWS, _NODE_TYPE}:
            node_type = self.node_type_in(inputs)
            ids = self._ids(inputs, node_type, own_ids)
            if _ROWS not in inputs:
                raise InputError(f"an update that has {IDS} needs their {_ROWS}")
            rows = self._new_parts.rows(node_type, inputs[_ROWS], _ROWS)
            new_rows = NewRows(node_type, ids, self.shape.rows_for(node_type, ids, rows))
        change = self._new_parts.read(inputs, asked.add_reverse, own_ids)
        if not (change or new_rows):
            raise InputError(f"an update needs one of the inputs {', '.join(known[:-1])}")
        return Update(change, new_rows)

    def _question(
        self, inputs: Tensors, model: Model, additions: Additions | None, own_ids: OwnIds
    ) -> Question:
        if self._links and (PAIRS in inputs or K in inputs):
            for encoder in self._links.encoders.values() if additions else ():
                encoder.require_additions(additions)  # type: ignore[arg-type]
            read = self._scores if PAIRS in inputs else self._recommendations
            return read(self._links, inputs, additions, own_ids)
        if self._links:
            _refuse(inputs, [CANDIDATES, INCLUDE_KNOWN], f"a request without {K}")
        if self._gives_only_scores:
            raise InputError(f"{ONLY_SCORES}; give {PAIRS}, or {IDS} with {K}")
        if additions:
            model.require_additions(additions)
        node_type = model.schema.seed_type
        ids = self._ids(inputs, node_type, own_ids)
        return Question(Request(ids, node_type, additions), 4 * model.shape.classes)

    def _scores(
        self, links: Links, inputs: Tensors, additions: Additions | None, own_ids: OwnIds
    ) -> Question:
        _refuse(inputs, [IDS, K, CANDIDATES, INCLUDE_KNOWN], PAIRS)
        self._new_parts.require_few(inputs[PAIRS].size // 2, PAIRS)
        pairs = ends_in(inputs[PAIRS], links.relation, own_ids, PAIRS).T
        return Question(Request(pairs, additions=additions, wanted=PairScores()), 4 * links.outputs)

    def _recommendations(
        self, links: Links, inputs: Tensors, additions: Additions | None, own_ids: OwnIds
    ) -> Question:
        links.require_one_output()
        source, _, target = links.relation
        if (k := _only_value(inputs, K, "iu", "integer")) < 1:
            raise InputError(f"{K} must be at least 1")
        self._new_parts.require_few(k, "targets for each source")
        candidates = self.usual_candidates
        if CANDIDATES in inputs:
            candidates = numbers_in(_vector(inputs, CANDIDATES), target, own_ids, CANDIDATES)
        include_known = self._include_known
        if INCLUDE_KNOWN in inputs:
            include_known = _only_value(inputs, INCLUDE_KNOWN, "b", "BOOL")
        wanted = BestTargets(k, include_known, candidates)
        request = Request(self._ids(inputs, source, own_ids), additions=additions, wanted=wanted)
        outputs = partial(_as_recommendations, own_ids, target)
        return Question(request, _BYTES_PER_PLACE * k, _RECOMMENDED, outputs)

    def _ids(self, inputs: Tensors, node_type: str, own_ids: OwnIds) -> np.ndarray:
        ids = _vector(inputs, IDS)
        self._new_parts.require_few(len(ids), "ids")
        return numbers_in(ids, node_type, own_ids, IDS)

    def _refuse_unknown(self, name: str) -> None:
        if name in (PAIRS, K):
            _ = self._choices.links  # this says why there are none
        if name == TIME:
            raise InputError(f"{TIME} needs a server that was started with --time-attribute")
        known = ", ".join(self._known_inputs)
        raise InputError(f"there is no input {quoted(name)}; the model has {known}")

    def _datatype(self, *node_types: str) -> str:
        return TEXT if self.first_ids.named_types & {*node_types} else "INT64"

    def _inputs(self) -> Iterator[Described]:
        yield IDS, self._datatype(self.usual_type), [-1]
        if len(self.first_ids.node_counts) > 1 and self._choices.given.model.module:
            yield _NODE_TYPE, TEXT, [1]
        if self._links:
            source, _, target = self._links.relation
            yield PAIRS, self._datatype(source, target), [2, -1]
            yield K, "INT64", [1]
            yield CANDIDATES, self._datatype(target), [-1]
            yield INCLUDE_KNOWN, "BOOL", [1]
        if self._clock:
            yield TIME, "FP64" if self._clock.is_float else "INT64", [-1]
        yield from self._new_parts.tensors()

    def _outputs(self) -> Iterator[Described]:
        yield OUTPUT, "FP32", [-1, -1 if self._links else self._choices.model.shape.classes]
        if self._links:
            datatypes = self._datatype(self._links.relation.target), "FP32", "INT64"
            yield from zip(_RECOMMENDED, datatypes, ([-1, -1], [-1, -1], [-1]), strict=True)


def _as_recommendations(own_ids: OwnIds, node_type: str, best: np.ndarray) -> Tensors:
    """JSON has no -inf, and text has no -1, so the counts say how many places are filled."""
    targets = best["target"]
    is_filled = targets != NO_TARGET
    if node_type in own_ids.named_types:
        targets = np.where(is_filled, own_ids.ids_of(targets, node_type).astype(object), "")
        targets = np.frompyfunc(str, 1, 1)(targets)
    tensors = targets, np.where(is_filled, best["score"], _LOWEST), is_filled.sum(1)
    return dict(zip(_RECOMMENDED, tensors, strict=True))


def _vector(inputs: Tensors, name: str) -> np.ndarray:
    if (ids := inputs.get(name)) is None or ids.shape[1:] not in ((), (1,)) or not ids.ndim:
        raise InputError(f"a request needs the input {name}, with the shape [n]")
    return ids.ravel()


def _only_value(inputs: Tensors, name: str, kinds: str, what: str) -> Any:
    if inputs[name].size != 1 or inputs[name].dtype.kind not in kinds:
        raise InputError(f"{name} must be one {what}, with the shape [1]")
    return inputs[name].item()


def _refuse(inputs: Tensors, names: list[str], what: str) -> None:
    for name in names:
        if name in inputs:
            raise InputError(f"{name} does not apply to {what}")
