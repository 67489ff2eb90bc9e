"""Reads LoadGen's accuracy log, whichever harness answered it, and scores it."""

import hashlib
import json
from pathlib import Path

import numpy as np

from rgat_bench.datasets.dataset import Dataset
from rgat_bench.datasets.files import check_range
from rgat_bench.errors import InputError, reading, writing
from rgat_bench.harness.postprocess import PostProcessIGBH
from rgat_bench.harness.result import Score
from rgat_bench.progress import log

ACCURACY_LOG = "mlperf_log_accuracy.json"
ACCURACY_TEXT = "accuracy.txt"
LARGEST_SUBMITTED_LOG = 10_240
_KEPT_BYTES = 4096
_SMALLEST_FLOAT_BITS = 1 << 23  # far above any class; below it, a float32 is denormal


def score_log(file: Path, dataset: Dataset, text_file: Path, dtype: str | None = None) -> Score:
    """Writes the score, and the log's hash, to `text_file`."""
    indices, classes = read_answers(file, dtype)
    check_range(indices, len(dataset.query_nodes), f"{file}, for this dataset,", "qsl_idx")
    check_range(classes, dataset.class_count, f"{file}, read as {classes.dtype},", "class")
    if classes.dtype == np.uint8 and dataset.class_count > 256:
        log.warning("%s has one-byte responses, so any class above 255 has wrapped round.", file)
    score = PostProcessIGBH(dataset).score(indices, classes)
    with writing(text_file):
        text_file.write_text(f"{score}\n{hash_line(file.read_bytes())}\n")
    return score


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
        responses = [bytes.fromhex(entry["data"]) for entry in entries]
    sizes, data = {len(response) for response in responses}, b"".join(responses)
    if len(sizes) > 1 or not sizes <= {1, 4, 8}:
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
    if not (entries := json.loads(text or "[]")):
        raise InputError(f"{file} is empty: only a run with --accuracy logs every answer")
    return entries


def _response_type(size: int, data: bytes) -> str:
    if size == 4:
        return "float32" if np.frombuffer(data, "<i4").max() >= _SMALLEST_FLOAT_BITS else "int32"
    return "uint8" if size == 1 else "int64"
