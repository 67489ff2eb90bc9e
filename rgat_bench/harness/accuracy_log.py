"""Reads LoadGen's accuracy log, from any harness, and the score reported for it.

An answer takes 70 bytes in the log and 500 once parsed, so the log is always read in blocks.
"""

import hashlib
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic_core import from_json

from rgat_bench.errors import InputError, reading

ACCURACY_LOG = "mlperf_log_accuracy.json"
ACCURACY_TEXT = "accuracy.txt"
MAX_SUBMITTED_LOG_BYTES = 10_240
_KEPT_BYTES = 4096
_TRUNCATION_MARK = b"..."
_BLOCK_BYTES = 1 << 20
_MAX_SAMPLES = 2**31  # node ids have 32 bits
_SCORE = re.compile(r"accuracy=(\d{1,3}\.?\d*)%, good=(\d{1,12}), total=([1-9]\d{0,11})")
_SMALLEST_FLOAT_BITS = 1 << 23  # far above any class; below it, a float32 is denormal


class StatedScore(NamedTuple):
    """Holds the score written in a file such as accuracy.txt."""

    percent: float
    good: int
    total: int
    is_partial: bool

    @classmethod
    def read(cls, file: Path) -> "StatedScore":
        with reading(file, "UTF-8 text"):
            score = cls.find(file.read_text(encoding="utf-8-sig"))
        if not score:
            example = "accuracy=72.879%, good=574565, total=788379"
            raise InputError(f"{file} has no line like {example!r}")
        return score

    @classmethod
    def find(cls, text: str) -> "StatedScore | None":
        if not (found := _SCORE.search(text)):
            return None
        return cls(float(found[1]), int(found[2]), int(found[3]), text.startswith("partial"))


class AccuracyLog(NamedTuple):
    file: Path
    indices: np.ndarray
    answers: np.ndarray
    hash_line: str

    @classmethod
    def read(
        cls, file: Path, dtype: str | None = None, outputs: int | None = None
    ) -> "AccuracyLog":
        return cls(file, *read_answers(file, dtype, outputs), hash_line(file))


def hash_line(file: Path, without: bytes = b"") -> str:
    """Hashes the file, leaving out every byte that is in `without`."""
    digest = hashlib.sha256()
    for block in _blocks(file):
        digest.update(block.translate(None, without) if without else block)
    return f"hash={digest.hexdigest()}"


def truncated(file: Path) -> bytes:
    """Returns the log truncated as MLPerf requires for a submission."""
    with reading(file, "a file"), file.open("rb") as stream:
        if (size := file.stat().st_size) <= MAX_SUBMITTED_LOG_BYTES:
            return stream.read()
        head = stream.read(_KEPT_BYTES)
        stream.seek(size - _KEPT_BYTES)
        return head + b"\n\n" + _TRUNCATION_MARK + b"\n\n" + stream.read()


def is_truncated(file: Path) -> bool:
    return _TRUNCATION_MARK in next(_blocks(file), b"")


def read_answers(
    file: Path, dtype: str | None = None, outputs: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sample indices, and their classes or their rows of this many outputs.

    Those are float32, unless `dtype` says int32.
    """
    indices, data = bytearray(), bytearray()  # these grow in place, where joining would copy
    for more_indices, more_data in _answers(file):
        indices += more_indices.tobytes()
        data += more_data
    found = np.frombuffer(indices, np.int32)
    size = len(data) // len(found)
    if outputs:
        kind = "int32" if dtype == "int32" else "float32"
        if size != 4 * outputs:
            raise InputError(
                f"{file} has {size}-byte responses, which are not {outputs:,} {kind} outputs"
            )
        return found, np.frombuffer(data, kind).reshape(-1, outputs)
    if size not in (1, 4, 8):
        raise InputError(f"{file} has responses of {size} bytes, not one class each")
    response_type = np.dtype(dtype or _response_type(size, data)).newbyteorder("<")
    if response_type.itemsize != size:
        raise InputError(f"{file} has {size}-byte responses, which cannot be {dtype}")
    return found, np.frombuffer(data, response_type)


def count_samples(file: Path) -> int:
    """Counts the distinct samples that were answered, keeping one bit for each."""
    seen, count = np.zeros(_MAX_SAMPLES // 8, np.uint8), 0  # an untouched page takes no memory
    for indices, _ in _answers(file):
        places, shifts = np.divmod(np.unique(indices), 8)
        bits = (1 << shifts).astype(np.uint8)
        count += int((seen[places] & bits == 0).sum())
        np.bitwise_or.at(seen, places, bits)
    return count


def _answers(file: Path) -> Iterator[tuple[np.ndarray, bytes]]:
    """Yields each block's sample indices, and its responses joined together."""
    sizes: set[float] = set()
    with reading(file, "a LoadGen accuracy log"):
        for entries in filter(None, _entries(file)):
            indices = [entry["qsl_idx"] for entry in entries]
            responses = [entry["data"] for entry in entries]
            if set(map(type, indices)) != {int}:
                raise ValueError("a qsl_idx is not a whole number")
            if not 0 <= min(indices) <= max(indices) < _MAX_SAMPLES:
                raise ValueError(f"a qsl_idx is outside 0 to {_MAX_SAMPLES - 1}")
            data = bytes.fromhex("".join(responses))
            sizes |= {digits / 2 for digits in set(map(len, responses))}
            if len(sizes) > 1 or not data or len(data) != len(entries) * max(sizes):
                found = sorted(map(int, sizes))
                raise InputError(f"{file} has responses of {found} bytes, not one class each")
            yield np.array(indices, np.int32), data
    if not sizes:
        raise InputError(f"{file} is empty: only a run with --accuracy logs every answer")


def _entries(file: Path) -> Iterator[list[dict]]:
    """Parses the JSON array block by block, cutting at the last `}`. Entries are never nested."""
    if is_truncated(file):
        raise InputError(f"{file} was truncated for submission; only the whole log can be scored")
    blocks = _blocks(file)
    # After the first cut, the rest starts with a comma, so a dummy entry is put before it.
    opening = b""
    rest = b""
    read = 0
    for block in chain([next(blocks, b"").removeprefix(BOM_UTF8)], blocks):
        head, brace, rest = (rest + block).rpartition(b"}")
        read += len(block)
        if brace:
            yield _parsed(opening + head + b"}]", read)[bool(opening) :]
            opening = b"[{}"
        if len(rest) > _BLOCK_BYTES:
            raise ValueError(f"an entry does not end by byte {read:,}")
    rest = (opening + rest).strip()
    if rest.startswith(b"[") and not rest.endswith(b"]"):
        raise InputError(f"{file} is cut off: its run did not finish, or its copy is incomplete")
    yield _parsed(rest or b"[]", read)[bool(opening) :]


def _parsed(text: bytes, end: int) -> list[dict]:
    try:
        entries = from_json(text)  # nearly twice as fast as json.loads
    except ValueError as error:
        cause = str(error).partition(" at line")[0]  # its position is within the block
        raise ValueError(f"{cause}, before byte {end:,}") from None
    if not isinstance(entries, list):
        raise ValueError("it is not a JSON array")
    return entries


def _blocks(file: Path) -> Iterator[bytes]:
    with reading(file, "a file"), file.open("rb") as stream:
        yield from iter(partial(stream.read, _BLOCK_BYTES), b"")


def _response_type(size: int, data: bytearray) -> str:
    if size == 4:
        return "float32" if np.frombuffer(data, "<i4").max() >= _SMALLEST_FLOAT_BITS else "int32"
    return "uint8" if size == 1 else "int64"
