"""Reads and writes the bodies of KServe's Open Inference Protocol, version 2, over HTTP.

A body is a JSON object. With the binary tensor extension, tensors' bytes follow it, and a header
gives its length.
"""

import math
import os
from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from rgat_bench.errors import InputError

JSON_LENGTH = "Inference-Header-Content-Length"
BINARY_EXTENSION = "binary_tensor_data"
TOKEN_VARIABLE = "RGAT_BENCH_TOKEN"
IDS, OUTPUT, DEFAULT_NAME = "ids", "output", "model"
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
_LENGTH_BYTES, _MAX_QUOTED = 4, 80


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Parameters(_Strict):
    binary_data_size: Annotated[int, Field(ge=0)] | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int | None = None
    shared_memory_region: str | None = None


class _Tensor(_Strict):
    name: str
    shape: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=2)]
    datatype: str
    parameters: _Parameters | None = None
    data: list[Any] | None = None


class _Wanted(_Strict):
    name: str
    parameters: _Parameters | None = None


class _Request(_Strict):
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: list[_Tensor]
    outputs: list[_Wanted] | None = None


class _Response(_Strict):
    outputs: list[_Tensor]


class Request(NamedTuple):
    id: str | None
    inputs: dict[str, np.ndarray]
    wants_binary: bool


class Body(NamedTuple):
    content: bytes
    headers: dict[str, str]


def token_from_environment() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} must be one line of ASCII")
    return token or None


def read_request(body: bytes, json_length: str | None) -> Request:
    """Raises InputError, and nothing else, for any body that is not a valid request."""
    request, tensors = _read(_Request, "inputs", body, json_length)
    wants_binary = bool(request.parameters and request.parameters.binary_data_output)
    for wanted in request.outputs or ():
        if wanted.name != OUTPUT:
            raise InputError(f"there is no output {quoted(wanted.name)}, only {OUTPUT}")
        if given := wanted.parameters:
            if given.classification or given.shared_memory_region:
                raise InputError("the extensions for classes and shared memory are not supported")
            wants_binary = wants_binary if given.binary_data is None else given.binary_data
    return Request(request.id, tensors, wants_binary)


def read_response(body: bytes, json_length: str | None) -> dict[str, np.ndarray]:
    return _read(_Response, "outputs", body, json_length)[1]


def write_request(name: str, values: np.ndarray, output: str | None, wants_binary: bool) -> Body:
    """Without the name of an output, it asks for all that the model has."""
    request: dict[str, Any] = {
        "inputs": [_described(name, values) | {"data": values.ravel().tolist()}]
    }
    if output:
        binary = {"parameters": {"binary_data": True}} if wants_binary else {}
        request["outputs"] = [{"name": output} | binary]
    elif wants_binary:
        request["parameters"] = {"binary_data_output": True}
    return json_body(request)


def write_response(model_name: str, request: Request, rows: np.ndarray) -> Body:
    tensor = _described(OUTPUT, rows)
    response: dict[str, Any] = {"model_name": model_name}
    if request.id is not None:
        response["id"] = request.id
    if not request.wants_binary:
        if not np.isfinite(rows).all():
            raise InputError("an output is not finite, which JSON cannot hold; ask for binary data")
        return json_body(response | {"outputs": [tensor | {"data": rows.ravel().tolist()}]})
    tensor["parameters"] = {"binary_data_size": rows.nbytes}
    text = to_json(response | {"outputs": [tensor]})
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}
    return Body(text + rows.tobytes(), headers)


def json_body(value: Mapping[str, Any]) -> Body:
    return Body(to_json(value), {"Content-Type": "application/json"})


def quoted(text: object) -> str:
    """Quotes a sender's text in a message, which must stay short whatever was sent."""
    return ascii(text)[:_MAX_QUOTED]


def _described(name: str, values: np.ndarray) -> dict[str, Any]:
    return {"name": name, "shape": values.shape, "datatype": _NAMES[values.dtype]}


def _read(
    kind: Any, key: str, body: bytes, json_length: str | None
) -> tuple[Any, dict[str, np.ndarray]]:
    start = len(body)
    if json_length is not None:
        is_number = json_length.isascii() and json_length.isdigit() and len(json_length) < 19
        if not is_number or (start := int(json_length)) > len(body):
            raise InputError(f"{JSON_LENGTH} must be a number of bytes within the body")
    try:
        message = kind.model_validate_json(body[:start])
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        raise InputError(f"{where}: {first['msg']}") from None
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
    if data and len(shape) == 2 and all(type(row) is list and len(row) == shape[1] for row in data):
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
    texts, start = [], 0
    while start < len(binary):
        first = start + _LENGTH_BYTES
        start = first + int.from_bytes(binary[start:first], "little")
        if start > len(binary):
            raise ValueError("an element is longer than the bytes that are left")
        texts.append(binary[first:start].decode())
    return texts
