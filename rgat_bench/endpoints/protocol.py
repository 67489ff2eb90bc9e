"""Reads and writes the bodies of KServe's Open Inference Protocol, version 2, over HTTP.

A body is a JSON object. With the binary tensor extension, tensors' bytes follow it, and a header
gives its length.
"""

import math
import os
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json, to_json

from rgat_bench.errors import InputError, quoted

JSON_LENGTH = "Inference-Header-Content-Length"
BINARY_EXTENSION = "binary_tensor_data"
TOKEN_VARIABLE = "RGAT_BENCH_TOKEN"
IDS = "ids"
PAIRS, K, CANDIDATES, INCLUDE_KNOWN = "pairs", "k", "candidates", "include_known"
TIME = "time"
OUTPUT, TARGETS = "output", "targets"
DEFAULT_NAME = "model"
OWN_NAME = "rgat-bench"
"""Our server gives this as its name."""
TEXT = "BYTES"
DATATYPES = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    TEXT: np.dtype(object),
}
_NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str},
}
_LENGTH_BYTES = 4
_MAX_DIMENSIONS, _MAX_TENSORS = 8, 4096
# Parsed, each of these takes dozens of times its one byte, so they are counted first.
_MAX_MARKS = {b"{": 4 * _MAX_TENSORS, b":": 16 * _MAX_TENSORS, b"[": 1 << 18}
_PIECE_VALUES = 1 << 14
_IGNORED_PARAMETERS = {
    # Triton's clients send these, for its scheduler.
    *("priority", "timeout", "sequence_id", "sequence_start", "sequence_end"),
    "triton_enable_empty_final_response",
    # MLServer's send these.
    *("content_type", "headers"),
}
_Count = Annotated[int, Field(ge=0, lt=2**31)]


class TooManyError(InputError):
    pass


class _Part(BaseModel):
    """Keeps the keys that it does not know, which a request may not have."""

    model_config = ConfigDict(strict=True, extra="allow", protected_namespaces=())


class _Parameters(_Part):
    binary_data_size: Annotated[int, Field(ge=0)] | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int | None = None
    shared_memory_region: str | None = None
    add_reverse: bool = False


class _Tensor(_Part):
    name: str
    shape: Annotated[list[_Count], Field(max_length=_MAX_DIMENSIONS)]
    datatype: str
    parameters: _Parameters | None = None
    data: list[Any] | None = None


class _Wanted(_Part):
    name: str
    parameters: _Parameters | None = None


class _Request(_Part):
    id: str | None = None
    model_name: str | None = None
    model_version: str | None = None
    """KServe's client repeats these two from the URL."""
    parameters: _Parameters | None = None
    inputs: Annotated[list[_Tensor], Field(max_length=_MAX_TENSORS)]
    outputs: Annotated[list[_Wanted], Field(max_length=_MAX_TENSORS)] | None = None


class _Response(_Part):
    outputs: list[_Tensor]


class InferRequest(NamedTuple):
    id: str | None
    inputs: dict[str, np.ndarray]
    wants_binary: bool
    outputs: dict[str, bool]
    """Names the outputs that it asks for, if not all, and says of each whether it is binary."""
    add_reverse: bool = False

    def require_among(self, outputs: Collection[str]) -> None:
        for name in self.outputs:
            if name not in outputs:
                raise InputError(f"there is no output {quoted(name)}, only {', '.join(outputs)}")


class Body(NamedTuple):
    content: bytes
    headers: dict[str, str]


class LongBody(NamedTuple):
    """Is written a piece at a time, since its text would take many times the answer's memory."""

    pieces: Iterator[bytes]
    headers: dict[str, str]


def token_from_environment() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} must be one line of ASCII")
    return token or None


def read_request(body: bytes, json_length: str | None) -> InferRequest:
    """Raises InputError, and nothing else, for any body that is not a valid request."""
    if len(body) > min(_MAX_MARKS.values()):
        _require_few_marks(body[: _json_end(body, json_length)])
    request, tensors = _read(_Request, "inputs", body, json_length)
    for part in (request, *request.inputs, *(request.outputs or ())):
        _require_known_keys(part)
    wants_binary = bool(request.parameters and request.parameters.binary_data_output)
    outputs = {}
    for wanted in request.outputs or ():
        is_binary = wanted.parameters.binary_data if wanted.parameters else None
        outputs[wanted.name] = wants_binary if is_binary is None else is_binary
    add_reverse = bool(request.parameters and request.parameters.add_reverse)
    return InferRequest(request.id, tensors, wants_binary, outputs, add_reverse)


def _require_few_marks(text: bytes) -> None:
    if all(text.count(mark) <= limit for mark, limit in _MAX_MARKS.items()):
        return
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
    if any(outside_strings.count(mark) > limit for mark, limit in _MAX_MARKS.items()):
        raise InputError("the body has too many objects or lists; give a large tensor's data flat")


def _require_known_keys(part: Any) -> None:
    """A request that was answered without what it asked for, such as `top_k`, would mislead."""
    if part.model_extra:
        raise InputError(f"the protocol has no field {quoted(min(part.model_extra))}")
    if not (given := part.parameters):
        return
    if given.classification or given.shared_memory_region:
        raise InputError("the extensions for classes and shared memory are not supported")
    if given.add_reverse and not isinstance(part, _Request):
        raise InputError("add_reverse is a parameter of the request, and not of a tensor")
    if unknown := given.model_extra.keys() - _IGNORED_PARAMETERS:
        raise InputError(f"there is no parameter {quoted(min(unknown))}")


def check_request(body: bytes) -> None:
    """Lets pass the fields and parameters that only another server may know."""
    _read(_Request, "inputs", body, None)


def read_response(body: bytes, json_length: str | None) -> dict[str, np.ndarray]:
    return _read(_Response, "outputs", body, json_length)[1]


def write_request(inputs: Mapping[str, np.ndarray], output: str | None, wants_binary: bool) -> Body:
    """Without the name of an output, it asks for all that the model has."""
    request: dict[str, Any] = {
        "inputs": [
            _described(name, values) | {"data": values.ravel().tolist()}
            for name, values in inputs.items()
        ]
    }
    if output:
        binary = {"parameters": {"binary_data": True}} if wants_binary else {}
        request["outputs"] = [{"name": output} | binary]
    elif wants_binary:
        request["parameters"] = {"binary_data_output": True}
    return json_body(request)


def write_response(
    model_name: str, version: str, request: InferRequest, outputs: Mapping[str, np.ndarray]
) -> Body | LongBody:
    response: dict[str, Any] = {"model_name": model_name, "model_version": version}
    if request.id is not None:
        response["id"] = request.id
    is_long = any(values.size > _PIECE_VALUES for values in outputs.values())
    tensors, in_json, binary = [], [], []
    for name, is_binary in (
        request.outputs or dict.fromkeys(outputs, request.wants_binary)
    ).items():
        tensors.append(tensor := _described(name, outputs[name]))
        values = outputs[name].ravel()
        if is_binary:
            binary.append(_as_binary(values))
            tensor["parameters"] = {"binary_data_size": binary[-1].nbytes}
        elif values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError("an output is not finite, which JSON cannot hold; ask for binary data")
        else:
            in_json.append(values)
            tensor["data"] = [] if is_long else values.tolist()
    body = json_body(response | {"outputs": tensors})
    text = _with_data(body.content, in_json) if is_long else [body.content]
    if not binary:
        return LongBody(iter(text), body.headers) if is_long else body
    head = b"".join(text)
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
    pieces = chain([head], (piece.tobytes() for values in binary for piece in _pieces_of(values)))
    if not is_long:
        return Body(b"".join(pieces), headers)
    headers["Content-Length"] = str(len(head) + sum(values.nbytes for values in binary))
    return LongBody(pieces, headers)


def _with_data(text: bytes, tensors: list[np.ndarray]) -> Iterator[bytes]:
    """Fills the last empty lists of a response, which are these tensors' data."""
    *openings, closing = text.rsplit(b'"data":[]', len(tensors))
    for opening, values in zip(openings, tensors, strict=True):
        yield opening + b'"data":['
        for place, piece in enumerate(_pieces_of(values)):
            yield b"," * bool(place) + to_json(piece.tolist())[1:-1]
        yield b"]"
    yield closing


def _pieces_of(values: np.ndarray) -> Iterator[np.ndarray]:
    return (values[start : start + _PIECE_VALUES] for start in range(0, len(values), _PIECE_VALUES))


def _as_binary(values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return values
    texts = map(str.encode, values)
    joined = b"".join(len(text).to_bytes(_LENGTH_BYTES, "little") + text for text in texts)
    return np.frombuffer(joined, np.uint8)


def json_body(value: Mapping[str, Any]) -> Body:
    return Body(to_json(value), {"Content-Type": "application/json"})


def _described(name: str, values: np.ndarray) -> dict[str, Any]:
    return {"name": name, "shape": values.shape, "datatype": _NAMES[values.dtype]}


def _json_end(body: bytes, json_length: str | None) -> int:
    if json_length is None:
        return len(body)
    is_number = json_length.isascii() and json_length.isdigit() and len(json_length) < 19
    if not is_number or int(json_length) > len(body):
        raise InputError(f"{JSON_LENGTH} must be a number of bytes within the body")
    return int(json_length)


def _read(
    kind: Any, key: str, body: bytes, json_length: str | None
) -> tuple[Any, dict[str, np.ndarray]]:
    start = _json_end(body, json_length)
    try:
        message = kind.model_validate(from_json(body[:start]))
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise InputError(f"{where}: {cause}") from None
    except ValueError as error:
        raise InputError(f"the body: Invalid JSON: {error}") from None
    tensors = {}
    for tensor in getattr(message, key):
        if tensor.name in tensors:
            raise InputError(f"the tensor {quoted(tensor.name)} is given twice")
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        binary = None if size is None else body[start : (start := start + size)]
        try:
            tensors[tensor.name] = _values_of(tensor, binary)
        except (ValueError, OverflowError) as error:
            raise InputError(f"the tensor {quoted(tensor.name)}: {error}") from None
    if start != len(body):
        raise InputError("the tensors' binary_data_size do not add up to the bytes after the JSON")
    return message, tensors


def _values_of(tensor: _Tensor, binary: bytes | None) -> np.ndarray:
    if (dtype := DATATYPES.get(tensor.datatype)) is None:
        raise ValueError(f"the datatype must be one of {', '.join(DATATYPES)}")
    if (binary is None) == (tensor.data is None):
        raise ValueError("it needs either data or the parameter binary_data_size")
    if binary is None:
        values = _from_json(tensor.data or [], tensor.shape, dtype)
    elif tensor.datatype == TEXT:
        values = np.array(_texts_in(binary), object)
    else:
        values = np.frombuffer(binary, dtype).copy()
    if len(values) != math.prod(tensor.shape):
        raise ValueError(f"the shape {tensor.shape} does not hold {len(values):,} values")
    return values.reshape(tensor.shape)


def _from_json(data: list[Any], shape: list[int], dtype: np.dtype) -> np.ndarray:
    for size in shape[1:]:
        if data and all(type(row) is list and len(row) == size for row in data):
            data = list(chain.from_iterable(data))
    if not set(map(type, data)) <= _JSON_TYPES[dtype.kind]:
        raise ValueError("its data does not have its datatype and shape")
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array(data, dtype)
    if dtype.kind in "iu" and data and dtype != np.int64:
        limits = np.iinfo(dtype)
        if not limits.min <= min(data) <= max(data) <= limits.max:
            raise ValueError("a value is outside its datatype's range")
    return np.array(data, dtype)


def _texts_in(binary: bytes) -> list[str]:
    texts = []
    start = 0
    while start < len(binary):
        first = start + _LENGTH_BYTES
        start = first + int.from_bytes(binary[start:first], "little")
        if start > len(binary):
            raise ValueError("an element is longer than the bytes that are left")
        texts.append(binary[first:start].decode())
    return texts
