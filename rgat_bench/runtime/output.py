"""Manages the output folder, which holds one finished run. Earlier ones move to `previous`."""

import itertools
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from rgat_bench.errors import InputError, RunError, writing
from rgat_bench.files.disk import require_writable
from rgat_bench.files.folders import kept_folder, scratch_folder
from rgat_bench.records.progress import log

_RUN_FILES = ("mlperf_log_*", "results.json", "accuracy.txt", "trace.json")


def clear_output(folder: Path, patterns: Sequence[str] = _RUN_FILES) -> None:
    """Makes sure that `folder` can be written and holds no result."""
    require_writable(folder)
    if earlier := [file for pattern in patterns for file in folder.glob(pattern)]:
        log.info("Moved the earlier run to %s.", set_aside(earlier, folder, folder))


def set_aside(earlier: Sequence[Path], root: Path, folder: Path) -> Path:
    """Moves files under `root` to a new place in `folder`'s `previous`, and returns it."""
    with writing(folder):
        stamp = time.strftime("%Y-%m-%d_%H%M%S", time.localtime(earlier[0].lstat().st_mtime))
        names = itertools.chain([stamp], (f"{stamp}_{n}" for n in itertools.count(2)))
        archive = next(path for name in names if not (path := folder / "previous" / name).exists())
        for file in earlier:
            (place := archive / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, place)
    return archive


def publish(staging: Path, folder: Path, patterns: Sequence[str] = _RUN_FILES) -> None:
    """Copies all of `staging`'s files to `folder`, or none. On failure they are kept elsewhere."""
    try:
        clear_output(folder, patterns)
        with writing(folder), scratch_folder(folder) as near:
            names = sorted((file.name for file in staging.iterdir()), key="results.json".__eq__)
            for name in names:
                shutil.copy2(staging / name, near)
            for name in names:
                (near / name).rename(folder / name)
    except InputError as error:
        raise RunError(f"{error}. {rescue(staging)}") from error


def publish_texts(texts: Mapping[str, str], folder: Path) -> None:
    with scratch_folder() as staging:
        with writing(staging):
            for name, text in texts.items():
                (staging / name).write_text(text, encoding="utf-8")
        publish(staging, folder, list(texts))


def rescue(staging: Path) -> str:
    """Moves finished work out of a temporary scratch folder, and says where it is."""
    kept = kept_folder()
    for file in staging.iterdir():
        shutil.move(file, kept)
    return f"The finished work is kept in {kept}"
