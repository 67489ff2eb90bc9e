"""The output folder. It holds one finished run; earlier ones move to `previous`."""

import itertools
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile

from rgat_bench.errors import writing
from rgat_bench.progress import log

_RUN_FILES = ("mlperf_log_*", "results.json", "accuracy.txt")


def clear_output(folder: Path, patterns: Sequence[str] = _RUN_FILES) -> None:
    """Makes sure that `folder` can be written and holds no result."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
        if not (earlier := [file for pattern in patterns for file in folder.glob(pattern)]):
            return
        stamp = time.strftime("%Y-%m-%d_%H%M%S", time.localtime(earlier[0].lstat().st_mtime))
        names = itertools.chain([stamp], (f"{stamp}_{n}" for n in itertools.count(2)))
        archive = next(path for name in names if not (path := folder / "previous" / name).exists())
        archive.mkdir(parents=True)
        for file in earlier:
            file.rename(archive / file.name)
    log.info("Moved the earlier run to %s.", archive)


def publish(staging: Path, folder: Path) -> None:
    clear_output(folder)
    with writing(folder):
        for file in sorted(staging.iterdir()):  # results.json is last
            shutil.move(file, folder / file.name)
