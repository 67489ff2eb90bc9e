import json
import multiprocessing
import os
import shutil
import signal
import sys
from collections import namedtuple
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rgat_bench import IGBH, InputError, prepare
from rgat_bench.graph.stores import arrays
from rgat_bench.graph.stores.arrays import map_adjacency
from rgat_bench.graph.stores.sorting import write_adjacency
from rgat_bench.records import progress
from tests.support import assert_same_dataset

OPTIONS = {"dataset_path": "copy", "prepared": "store", "feature_dtype": "int8"}
FORKED = multiprocessing.get_context("fork")


def opened():
    return IGBH("copy", prepared="store", feature_dtype="int8")


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*.npy")}


@given(
    edges=st.lists(st.tuples(st.integers(0, 2**31 - 1), st.sampled_from([0, 1, 1, 1, 5, 6, 30]))),
    piece=st.integers(1, 20),
)
def test_sorting_in_pieces_equals_sorting_in_memory(edges, piece):
    ends = np.array(edges, np.int64).reshape(-1, 2)
    pieces = (ends[start : start + piece].T for start in range(0, len(ends), piece))
    list(write_adjacency(Path(), pieces, 33, piece))
    offsets, sources = map_adjacency(Path(), 33)
    found = [sources[offsets[v] : offsets[v + 1]].tolist() for v in range(33)]
    assert found == [sorted(u for u, target in edges if target == v) for v in range(33)]


def test_a_second_use_and_fp32_features_write_nothing(igbh_copy):
    sources = stamps("copy")
    prepare(dataset_path="copy", prepared="store")
    before = stamps("store")
    assert len(IGBH("copy", prepared="store").graph.adjacency) == 11
    assert (stamps("store"), stamps("copy")) == (before, sources)
    assert {file.name for file in before} == {"offsets.npy", "sources.npy"}


def prepare_until_killed(step):
    torch.set_num_threads(1)
    arrays._SAFE_POINT_BYTES, arrays._PIECE_VALUES = 4000, 2000
    steps = count()
    progress.report_progress = lambda *_: next(steps) < step or os.kill(os.getpid(), signal.SIGKILL)
    prepare(**OPTIONS)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_after_a_kill_at_any_step_the_next_run_finishes(igbh, igbh_copy):
    expected, sources = IGBH(igbh, feature_dtype="int8"), stamps("copy")
    for step in count():
        shutil.rmtree("store", ignore_errors=True)
        (process := FORKED.Process(target=prepare_until_killed, args=[step])).start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        parts = json.loads(Path("store/manifest.json").read_text())["parts"].values()
        finished = {f: t for part in parts for f, t in stamps(f"store/{part['folder']}").items()}
        assert_same_dataset(opened(), expected)
        assert finished.items() <= stamps("store").items()
    assert step > 30
    assert stamps("copy") == sources


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_start_at_once_share_one_store(igbh, igbh_copy):
    processes = [FORKED.Process(target=prepare_until_killed, args=[sys.maxsize]) for _ in range(3)]
    for process in processes:
        process.start()
    assert [process.join() or process.exitcode for process in processes] == [0, 0, 0]
    before = stamps("store")
    assert_same_dataset(opened(), IGBH(igbh, feature_dtype="int8"))
    assert stamps("store") == before


def test_a_changed_source_is_prepared_again_and_nothing_else_is(igbh_copy):
    prepare(**OPTIONS)
    before = stamps("store")
    np.save(igbh_copy / "paper__topic__fos/edge_index.npy", [[4, 1]])
    assert opened().graph.adjacency["paper", "topic", "fos"].sources.tolist() == [4]
    changed = {file.parent.stem for file, _ in stamps("store").items() ^ before.items()}
    assert changed == {"edges-COO-topic", "edges-COO-rev_topic"}
    assert len(stamps("store")) == len(before)


def test_a_damaged_part_is_prepared_again(igbh, igbh_copy):
    os.truncate(next(prepare(**OPTIONS).glob("edges-COO-cites.*/sources.npy")), 200)
    assert_same_dataset(opened(), IGBH(igbh, feature_dtype="int8"))


def test_a_store_from_a_later_release_is_refused_and_kept(igbh_copy):
    (prepare(**OPTIONS) / "manifest.json").write_text('{"format": 3}')
    before = stamps("store")
    with pytest.raises(InputError, match="format 3: upgrade"):
        prepare(**OPTIONS)
    assert stamps("store") == before


def test_too_little_disk_says_how_much_is_needed(igbh_copy, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(InputError, match=r"needs [\d.]+ [kMG]B and store has 1.0 kB free"):
        prepare(**OPTIONS)
    assert not stamps("store")
