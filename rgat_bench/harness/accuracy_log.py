"""Reads LoadGen's accuracy log, whichever harness answered it, and the score stated for it."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic_core import from_json

from rgat_bench.errors import InputError, reading

ACCURACY_LOG = "mlperf_log_accuracy.json"
ACCURACY_TEXT = "accuracy.txt"
LARGEST_SUBMITTED_LOG = 10_240
_KEPT_BYTES = 4096
_SCORE = re.compile(r"accuracy=(\d+\.?\d*)%, good=(\d{1,12}), total=([1-9]\d{0,11})")
_SMALLEST_FLOAT_BITS = 1 << 23  # far above any class; below it, a float32 is denormal


class StatedScore(NamedTuple):
    """What a file such as accuracy.txt says."""

    percent: float
    good: int
    total: int
    is_partial: bool

    @classmethod
    def read(cls, file: Path) -> "StatedScore":
        with reading(file, "UTF-8 text"):
            text = file.read_text(encoding="utf-8-sig")
        if not (found := _SCORE.search(text)):
            example = "accuracy=72.879%, good=574565, total=788379"
            raise InputError(f"{file} has no line like {example!r}")
        return cls(float(found[1]), int(found[2]), int(found[3]), text.startswith("partial"))


class AccuracyLog(NamedTuple):
    file: Path
    indices: np.ndarray
    classes: np.ndarray
    hash_line: str

    @classmethod
    def read(cls, file: Path, dtype: str | None = None) -> "AccuracyLog":
        return cls(file, *read_answers(file, dtype), hash_line(file.read_bytes()))


def hash_line(log_bytes: bytes) -> str:
    return f"hash={hashlib.sha256(log_bytes).hexdigest()}"


def truncated(log_bytes: bytes) -> bytes:
    """As MLPerf has it submitted."""
    if len(log_bytes) <= LARGEST_SUBMITTED_LOG:
        return log_bytes
    return log_bytes[:_KEPT_BYTES] + b"\n\n...\n\n" + log_bytes[-_KEPT_BYTES:]


def is_truncated(log_bytes: bytes) -> bool:
    return b"..." in log_bytes


def read_answers(file: Path, dtype: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The sample indices and their classes, in the log's order."""
    with reading(file, "a LoadGen accuracy log"):
        entries = _entries(file, file.read_bytes())
        indices = np.array([entry["qsl_idx"] for entry in entries], np.int64)
        responses = [entry["data"] for entry in entries]
        data = bytes.fromhex("".join(responses))
    sizes = {digits // 2 for digits in set(map(len, responses))}
    if len(sizes) > 1 or not sizes <= {1, 4, 8} or len(data) != len(entries) * max(sizes):
        raise InputError(f"{file} has responses of {sorted(sizes)} bytes, not one class each")
    (size,) = sizes
    response_type = np.dtype(dtype or _response_type(size, data)).newbyteorder("<")
    if response_type.itemsize != size:
        raise InputError(f"{file} has {size}-byte responses, which cannot be {dtype}")
    return indices, np.frombuffer(data, response_type)


def _entries(file: Path, log_bytes: bytes) -> list[dict]:
    text = log_bytes.decode("utf-8-sig").strip()
    if is_truncated(log_bytes):
        raise InputError(f"{file} was truncated for submission; only the whole log can be scored")
    if text.startswith("[") and not text.endswith("]"):
        raise InputError(f"{file} is cut off: its run did not finish, or its copy is incomplete")
    if not (entries := from_json(text or "[]")):  # nearly twice as fast as json.loads
        raise InputError(f"{file} is empty: only a run with --accuracy logs every answer")
    return entries


def _response_type(size: int, data: bytes) -> str:
    if size == 4:
        return "float32" if np.frombuffer(data, "<i4").max() >= _SMALLEST_FLOAT_BITS else "int32"
    return "uint8" if size == 1 else "int64"
