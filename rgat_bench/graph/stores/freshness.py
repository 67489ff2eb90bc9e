"""Notices a source file that has other contents under the same size and modification time.

A file's stamp changes whenever it is written, but also when it is copied or its permissions are
set. So a new stamp only starts one comparison of the part with its source.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from rgat_bench.errors import InputError
from rgat_bench.files.disk import write_atomically
from rgat_bench.files.folders import cache_folder
from rgat_bench.files.stamps import stamps_of
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import EdgeList, edge_keys

STAMPS = "stamps.json"
_PIECE_VALUES = 1 << 22
_ODD = np.uint64(0x9E3779B97F4A7C15)


def has_its_stamps(folder: Path, files: Sequence[Path]) -> bool:
    """Says whether the part in this folder is known to hold what these files now have."""
    if not files:
        return True
    stamps = stamps_of(files)
    recorded = []
    for place in folder / STAMPS, _place_in_cache(folder):
        with suppress(OSError, ValueError):
            recorded.append(json.loads(place.read_text()))
    if recorded:
        return stamps in recorded
    # Earlier releases kept no stamps. Files that are older than such a part are what it came from.
    if is_older := all(changed <= folder.stat().st_mtime_ns for changed, _ in stamps):
        renew_stamps(folder, stamps)
    return is_older


def renew_stamps(folder: Path, stamps: list[list[int]]) -> None:
    """Uses the cache for a store that is read-only, or that an earlier release wrote."""
    if (folder / STAMPS).exists():
        with suppress(OSError):
            return write_atomically(folder / STAMPS, json.dumps(stamps))
    with suppress(OSError, InputError):
        (place := _place_in_cache(folder)).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(place, json.dumps(stamps))
    return None


def _place_in_cache(folder: Path) -> Path:
    part = f"{folder.resolve()} {folder.stat().st_mtime_ns}"
    return (
        cache_folder() / "stamps" / hashlib.sha256(part.encode(errors="replace")).hexdigest()[:32]
    )


def edge_digest(pieces: Iterable[EdgeList], values: np.ndarray | None = None) -> int:
    """Hashes the edges, each with its row of the values, in a way that ignores their order."""
    total = start = 0
    for sources, targets in pieces:
        bits = _mixed(edge_keys(sources, targets).view(np.uint64) + _ODD)
        if values is not None and len(bits):
            rows = np.ascontiguousarray(values[start : start + len(bits)]).reshape(len(bits), -1)
            own = rows.view(np.uint8)
            bits = _mixed(bits + own @ _mixed(np.arange(1, own.shape[1] + 1, dtype=np.uint64)))
        total = total + int(bits.sum())
        start = start + len(bits)
    return total % 2**64


def _mixed(bits: np.ndarray) -> np.ndarray:
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * _ODD
    return bits ^ (bits >> np.uint64(29))


def holds_rows(stored: FeatureTable, between: Callable[[int, int], FeatureTable]) -> bool:
    """Says whether converting the given rows again would give the stored ones."""
    step = max(1, _PIECE_VALUES // stored.width)
    for start in range(0, len(stored), step):
        kept = stored.between(start, start + step)
        given = between(start, start + len(kept)).converted(stored.rows.dtype, stored.columns)
        for ours, theirs in (kept.rows, given.rows), (kept.scales, given.scales):
            if ours is not None and theirs is not None and not _have_same_bits(ours, theirs):
                return False
    return True


def _have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.contiguous().view(torch.uint8))
