"""A CRC-32 for each block of a stored array, in a file beside it.

Blocks let a run verify whatever part of a large store it has time for.
"""

import math
import random
import time
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from rgat_bench.host.limits import usable_cores
from rgat_bench.records.progress import timed_progress

SUFFIX = ".crc32"
RUN_SECONDS = 2.0
"""A run spends this long verifying checksums."""
_BLOCK_BYTES = 4 << 20
_BLOCKS_PER_THREAD = 8  # between checks of the deadline


def write_checksums(folder: Path) -> None:
    """Writes a checksum file beside every array under `folder`."""
    with ThreadPoolExecutor(usable_cores()) as threads:
        for file in list(folder.rglob("*.npy")):
            blocks = range(_block_count(file))
            sums = np.fromiter(threads.map(_checksum, [file] * len(blocks), blocks), "<u4")
            file.with_suffix(SUFFIX).write_bytes(sums.tobytes())


def checksum_of_folders(folders: Iterable[Path]) -> int:
    """Stands for all the arrays in the folders, and reads only their checksums."""
    files = [file for folder in folders for file in sorted(folder.glob(f"*{SUFFIX}"))]
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def damaged_files(files: Iterable[Path], seconds: float = math.inf) -> set[Path]:
    """Returns the files that differ from their checksums, as far as `seconds` allows checking."""
    deadline = time.monotonic() + seconds
    damaged = set()
    blocks = []
    for file in files:
        stated = file.with_suffix(SUFFIX)
        if file.exists() and stated.exists() and stated.stat().st_size == 4 * _block_count(file):
            blocks += [(file, *entry) for entry in enumerate(np.fromfile(stated, "<u4").tolist())]
        else:
            damaged.add(file)
    if seconds < math.inf:  # so that each run verifies other blocks
        random.Random().shuffle(blocks)
    return damaged | _mismatches(blocks, deadline)


def _mismatches(blocks: Sequence[tuple[Path, int, int]], deadline: float) -> set[Path]:
    damaged = set()
    step = _BLOCKS_PER_THREAD * usable_cores()
    report = timed_progress("Verifying")
    with ThreadPoolExecutor(usable_cores()) as threads:
        for start in range(0, len(blocks), step):
            files, numbers, stated = zip(*blocks[start : start + step], strict=True)
            found = threads.map(_checksum, files, numbers)
            damaged |= {f for f, a, b in zip(files, found, stated, strict=True) if a != b}
            if deadline == math.inf:
                report(min(1.0, (start + step) / len(blocks)))
            elif time.monotonic() > deadline:
                break
    return damaged


def _block_count(file: Path) -> int:
    return -(-file.stat().st_size // _BLOCK_BYTES)


def _checksum(file: Path, block: int) -> int:
    with file.open("rb") as stream:
        stream.seek(block * _BLOCK_BYTES)
        return zlib.crc32(stream.read(_BLOCK_BYTES))
