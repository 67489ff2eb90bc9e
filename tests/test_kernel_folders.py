"""Kernels that an earlier process compiled are found, also where nothing can be written now."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rgat_bench.files import folders
from rgat_bench.host import kernel_folders
from tests.support import ROOT

KERNEL = """
from rgat_bench.host.compiled import kept_kernel

def add(number):
    return number + 1

def is_loaded():
    kernel = kept_kernel()(type(add)(add.__code__, globals()))
    assert kernel(1) == 2
    return bool(kernel.stats.cache_hits)
"""
# Permissions do not stop root, so a list of writable folders stands in for them.
EACH_PLACE = """
import os, shutil, sys
from pathlib import Path
from rgat_bench.files import folders
from rgat_bench.host import kernel_folders
import own

def is_loaded(*writable):
    def is_writable(folder):
        return any(folder.absolute().is_relative_to(Path(each).absolute()) for each in writable)
    folders.is_writable = kernel_folders.is_writable = is_writable
    return own.is_loaded()

def saved():
    return {file: file.stat().st_mtime_ns for file in Path().rglob("*.nb?")}

folders._LASTING_TEMPORARY_FOLDERS = (Path("public"),)
assert not is_loaded() and not saved()
for place in "named", "__pycache__", sys.argv[1], sys.argv[2], "public", "given":
    if place == "given":
        os.environ["RGAT_BENCH_CACHE"] = place
    assert not is_loaded(place), place
    before = saved()
    assert len(before) == 2, place
    assert is_loaded() and is_loaded(".") and saved() == before, place
    if place != "given":
        shutil.rmtree(place)

for file in before:
    file.write_bytes(b"damaged")
assert not is_loaded("named") and is_loaded()
"""
SOURCE = Path("/package/own.py")
as_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")


def test_a_kernel_is_loaded_from_each_read_only_place():
    Path("own.py").write_text(KERNEL)
    caches = Path("Library/Caches" if sys.platform == "darwin" else ".cache")
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "HOME": str(Path.cwd()),
        "XDG_CACHE_HOME": str(caches.absolute()),
        "NUMBA_CACHE_DIR": "named",
        "RGAT_BENCH_CACHE": "",
    }
    command = [sys.executable, "-c", EACH_PLACE, caches / "numba", caches / "rgat-bench"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert not done.returncode, done.stderr


@pytest.fixture
def public(tmp_path, monkeypatch):
    (folder := tmp_path / "public").mkdir()
    folder.chmod(0o1777)
    monkeypatch.setattr(folders, "_LASTING_TEMPORARY_FOLDERS", (folder,))
    return folder


@as_root
@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize("name", ["rgat-bench-cache-0", "named"])
def test_another_users_folder_in_a_public_place_is_not_used(public, name, is_link, monkeypatch):
    monkeypatch.setattr(kernel_folders.config, "CACHE_DIR", str(public / "named/kernels"))
    monkeypatch.setattr(kernel_folders, "is_writable", lambda path: path.is_relative_to(public))
    (kept := kernel_folders._within(public / name / "kernels", SOURCE)).mkdir(parents=True)
    if is_link:
        (public / name).symlink_to(Path(shutil.move(public / name, "elsewhere")).absolute())
    assert kept in kernel_folders.folders_to_load(SOURCE)
    os.lchown(public / name, 12345, -1)
    assert kept not in kernel_folders.folders_to_load(SOURCE)
    assert kernel_folders.folder_to_save(SOURCE) != kept
