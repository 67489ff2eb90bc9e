"""Asks an endpoint about a graph's nodes or links, in the tensors that its metadata lists."""

from typing import Any, NamedTuple

import numpy as np

from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.endpoints import protocol
from rgat_bench.endpoints.client import EndpointClient
from rgat_bench.endpoints.client_connections import Outcome
from rgat_bench.errors import InputError, RunError
from rgat_bench.graph.clock import Clock
from rgat_bench.graph.links import NO_TARGET, BestTargets, PairScores, Wanted

_NAMING_NODES = protocol.IDS, protocol.PAIRS, protocol.CANDIDATES


class Subject(NamedTuple):
    """Says what the samples are."""

    node_types: tuple[str, ...]
    """Has the nodes' type or, for links, the sources' and the targets'."""
    own_ids: OwnIds | None = None
    clock: Clock | None = None
    wanted: Wanted | None = None


class GraphQuestions:
    """Takes and gives the nodes' numbers and moments, which an endpoint knows as ids and times."""

    def __init__(self, client: EndpointClient, subject: Subject) -> None:
        """Asks for a first answer. If that fails, it closes the client."""
        self._client = client
        self._node_types = subject.node_types
        self._clock = subject.clock
        self._own_ids = own if (own := subject.own_ids) and own.named_types else None
        self._takes_pairs = isinstance(subject.wanted, PairScores)
        self._recommends = isinstance(subject.wanted, BestTargets)
        self._usual_output = protocol.TARGETS if self._recommends else protocol.OUTPUT
        with client.preparing():
            self._read_metadata()
            self._other_inputs = self._inputs_for(subject.wanted)
            first = self.predict(np.zeros((1, 2) if self._takes_pairs else 1, np.int64))
        self.outputs = first.shape[1] if first.ndim == 2 else None
        """The width of the endpoint's logits. It is None if the endpoint gives classes."""

    def predict(self, ids: np.ndarray, moments: np.ndarray | None = None) -> np.ndarray:
        return self.answer_in(self._client.ask(self.message_for(ids, moments)), ids)

    def message_for(self, ids: np.ndarray, moments: np.ndarray | None) -> bytes:
        if self._takes_pairs:
            named = np.stack(list(map(self._named, ids.T, self._node_types)))
        else:
            named = self._named(ids, self._node_types[0]).reshape(self._id_shape)
        inputs = {self._input_name: named, **self._other_inputs}
        if self._clock and moments is not None:
            inputs[protocol.TIME] = self._clock.times_of(moments).reshape(self._id_shape)
        body = protocol.write_request(inputs, self._output_name, self._wants_binary)
        return self._client.message_for(body.content)

    def answer_in(self, outcome: Outcome, ids: np.ndarray) -> np.ndarray:
        """Returns a class, or a row of outputs or of targets, for each id."""
        reply = self._client.accepted(outcome)
        try:
            rows = self._rows_in(protocol.read_response(reply.body, reply.json_length))
            if not rows.ndim or len(rows) != len(ids):
                raise InputError(f"it has the shape {list(rows.shape)}, for {len(ids):,} samples")
        except (InputError, KeyError) as error:
            url = self._client.url
            raise RunError(f"{url} gave an answer that cannot be read: {error}") from None
        return rows

    def _read_metadata(self) -> None:
        server = self._client.server
        self._wants_binary = protocol.BINARY_EXTENSION in (server.get("extensions") or ())
        # KServe and MLServer list no tensors unless the model's author has described them.
        inputs = self._client.model.get("inputs") or []
        outputs = self._client.model.get("outputs")
        self._output_name = (
            _tensor(outputs, self._usual_output, "output")["name"] if outputs else None
        )
        usual = protocol.PAIRS if self._takes_pairs else protocol.IDS
        unlisted = {"name": usual, "datatype": "INT64", "shape": [-1]}
        main = _tensor(inputs or [unlisted], usual, "input")
        self._input_name = main["name"]
        self._id_shape = (-1,) if self._takes_pairs else (-1, *[1] * (len(main["shape"]) - 1))
        self._id_type = self._type_of_ids(main["datatype"], inputs)
        if self._clock and inputs and all(each["name"] != protocol.TIME for each in inputs):
            raise InputError(
                f"{self._client.url} has no input {protocol.TIME}, so its seeds would see their "
                "future; serve it with --time-attribute"
            )

    def _type_of_ids(self, datatype: str, inputs: list[dict[str, Any]]) -> np.dtype:
        """Refuses an endpoint that would take ids for numbers, or numbers for ids."""
        url = self._client.url
        listed = protocol.DATATYPES[datatype]
        if listed.kind not in "iuO":
            raise InputError(f"{url} takes ids as {datatype}, and not as integers or text")
        if not (own := self._own_ids):
            if datatype == protocol.TEXT:
                raise InputError(f"{url} takes ids as text; name them with --id-attribute")
            return listed
        naming = [each["datatype"] for each in inputs if each["name"] in _NAMING_NODES]
        if self._client.server.get("name") == protocol.OWN_NAME and protocol.TEXT not in naming:
            raise InputError(f"{url} takes the nodes' numbers; serve it with --id-attribute too")
        every = (own.ids_of(np.arange(own.node_counts[t]), t) for t in self._node_types)
        if datatype == protocol.TEXT or all(_fit(ids, listed) for ids in every):
            return listed
        if inputs and protocol.TEXT not in naming:
            raise InputError(f"{url} takes ids as {datatype}, which cannot hold --id-attribute's")
        return protocol.DATATYPES[protocol.TEXT]

    def _inputs_for(self, wanted: Wanted | None) -> dict[str, np.ndarray]:
        if not isinstance(wanted, BestTargets):
            return {}
        inputs = {protocol.K: np.array([wanted.k])}
        if wanted.include_known:
            inputs[protocol.INCLUDE_KNOWN] = np.array([True])
        if wanted.candidates is not None:
            inputs[protocol.CANDIDATES] = self._named(wanted.candidates, self._node_types[1])
        if self._own_ids:
            self._own_ids.prepare_to_read()
        return inputs

    def _named(self, numbers: np.ndarray, node_type: str) -> np.ndarray:
        ids = self._own_ids.ids_of(numbers, node_type) if self._own_ids else numbers
        if self._id_type.kind == "O":
            return np.array(list(map(str, ids.tolist())), object)
        return ids.astype(self._id_type, copy=False)

    def _rows_in(self, tensors: dict[str, np.ndarray]) -> np.ndarray:
        name = self._output_name
        if not name:
            listed = [{"name": each} for each in tensors]
            name = _tensor(listed, self._usual_output, "output")["name"]
        output = tensors[name]
        if self._recommends:
            output = self._numbered(output)
        elif output.dtype.kind == "O":
            raise InputError(f"{name} is text")
        elif output.dtype.kind != "f":
            return output.reshape(-1)
        return output[:, None] if output.ndim == 1 else output

    def _numbered(self, targets: np.ndarray) -> np.ndarray:
        is_text = targets.dtype.kind == "O"
        if not self._own_ids:
            if is_text:
                raise InputError("its targets are text; name them with --id-attribute")
            return targets
        is_filled = targets != ("" if is_text else NO_TARGET)
        numbers = np.full(targets.shape, NO_TARGET)
        numbers[is_filled] = self._own_ids.numbers(targets[is_filled], self._node_types[1])
        return numbers


def _fit(ids: np.ndarray, integers: np.dtype) -> bool:
    limits = np.iinfo(integers)
    return ids.dtype.kind in "iu" and limits.min <= int(ids.min()) <= int(ids.max()) <= limits.max


def _tensor(listed: list[dict[str, Any]], usual: str, what: str) -> dict[str, Any]:
    named = [tensor for tensor in listed if tensor["name"] == usual]
    named = named or [tensor for tensor in listed if tensor["name"] != protocol.TIME]
    if len(named) != 1:
        raise InputError(
            f"the endpoint's model must have one {what}, or one that is called {usual}"
        )
    return named[0]
