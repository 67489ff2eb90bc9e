"""Damage to a prepared or shared store is noticed, and never causes a wild read."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rgat_bench import IGBH, InputError, doctor, prepare, store
from rgat_bench.files.arrays import map_array
from rgat_bench.graph import topology
from rgat_bench.graph.stores import checksums, prepared, shared
from rgat_bench.graph.stores.shared import SharedDataset
from rgat_bench.graph.topology import compress
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.support import assert_same_dataset, mutations

OPTIONS = {"dataset_path": "copy", "prepared": "store", "feature_dtype": "int8"}


def opened():
    return IGBH("copy", prepared="store", feature_dtype="int8")


def overwrite(file, place, content):
    with file.open("r+b") as stream:
        stream.seek(place, os.SEEK_END if place < 0 else os.SEEK_SET)
        stream.write(content)


def flip_a_bit(file):
    overwrite(file, -4, bytes([file.read_bytes()[-4] ^ 1]))


def zero_a_block(file):
    overwrite(file, 140, bytes(min(4096, file.stat().st_size - 140)))


def store_check():
    return next(check for check in doctor(**OPTIONS) if check.name == "prepared store")


def strip_checksums(folder):
    """Leaves the store as the first release wrote it."""
    manifest = json.loads((folder / "manifest.json").read_text())
    for part in manifest.get("parts", {}).values():
        part["files"] = {name: size for name, size in part["files"].items() if ".npy" in name}
    manifest = {key: value for key, value in manifest.items() if "checksum" not in key}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    for file in folder.rglob("*.crc32"):
        file.unlink()


@pytest.fixture
def in_shared_memory(igbh, monkeypatch):
    monkeypatch.setenv("RGAT_BENCH_SHM", str(Path("shm").resolve()))
    store(action="publish", name="a", dataset_path=igbh, feature_dtype="int8")
    return Path("shm/a")


@pytest.mark.parametrize("damage", [flip_a_bit, zero_a_block])
@pytest.mark.parametrize(
    "name", ["*cites*/sources.npy", "*-topic*/offsets.npy", "*author*/rows.npy", "*fos*/scales.npy"]
)
def test_a_damaged_array_is_reported_and_rebuilt_and_nothing_else_is(igbh, igbh_copy, name, damage):
    (file,) = prepare(**OPTIONS).glob(name)
    others = {f: f.stat().st_mtime_ns for f in Path("store").glob("*/*") if f.parent != file.parent}
    damage(file)
    assert store_check().passed is False
    assert file.parent.stem in store_check().detail
    assert_same_dataset(opened(), IGBH(igbh, feature_dtype="int8"))
    assert store_check().passed
    assert others == {file: file.stat().st_mtime_ns for file in others}


@pytest.mark.slow
def test_a_run_verifies_what_it_has_time_for_and_prepare_verifies_all(igbh_copy, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 8)
    monkeypatch.setattr(prepared, "RUN_SECONDS", 0)
    read, checksum = [], checksums._checksum
    (file,) = prepare(**OPTIONS).glob("*cites*/sources.npy")
    whole = file.read_bytes()
    monkeypatch.setattr(checksums, "_checksum", lambda *at: read.append(at) or checksum(*at))
    assert opened().graph
    assert 0 < len(read) < len(whole) // 8
    flip_a_bit(file)
    prepare(**OPTIONS)
    assert file.read_bytes() == whole


def test_a_cut_manifest_is_kept_and_the_store_rebuilt(igbh, igbh_copy, caplog):
    os.truncate(prepare(**OPTIONS) / "manifest.json", 100)
    assert not store_check().passed
    assert_same_dataset(opened(), IGBH(igbh, feature_dtype="int8"))
    assert "manifest.json is damaged" in caplog.text
    assert Path("store/manifest-2.json").stat().st_size == 100


def test_a_store_without_checksums_is_checked_for_its_structure(igbh, igbh_copy, caplog):
    strip_checksums(prepare(**OPTIONS))
    before = {file: file.stat().st_mtime_ns for file in Path("store").rglob("*")}
    prepare(**OPTIONS)
    assert "only their structure was verified" in caplog.text
    assert before == {file: file.stat().st_mtime_ns for file in Path("store").rglob("*")}
    zero_a_block(next(Path("store").glob("*cites*/sources.npy")))
    assert_same_dataset(opened(), IGBH(igbh, feature_dtype="int8"))


@pytest.mark.parametrize("name", ["edges-0/sources.npy", "features-1/rows.npy", "labels.npy"])
def test_a_damaged_shared_store_is_refused_with_the_remedy(in_shared_memory, name):
    flip_a_bit(in_shared_memory / name)
    with pytest.raises(InputError, match=f"{name} is damaged; drop the store and publish it again"):
        SharedDataset("a")
    assert any(check.passed is False and name in check.detail for check in doctor(store="a"))


def test_a_shared_store_without_checksums_opens_whole(igbh, in_shared_memory):
    strip_checksums(in_shared_memory)
    assert_same_dataset(SharedDataset("a"), IGBH(igbh, feature_dtype="int8"))


@pytest.mark.parametrize(
    ("array", "value"),
    [("sources", 1 << 30), ("sources", -1), ("offsets", 1 << 40), ("offsets", -(1 << 40))],
)
def test_damage_that_was_not_verified_is_never_followed(
    in_shared_memory, monkeypatch, array, value
):
    class FrameworksSampler(NeighbourSampler):
        pass

    monkeypatch.setattr(shared, "damaged_files", lambda *_: set())
    np.load(in_shared_memory / f"edges-0/{array}.npy", mmap_mode="r+")[1] = value
    edges = SharedDataset("a").graph
    with pytest.raises(InputError, match="cites edges are damaged"):
        NeighbourSampler(edges, "paper", (1000,)).sample(np.arange(300))
    with pytest.raises(InputError, match="cites edges are damaged"):
        FrameworksSampler(edges, "paper")


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), min_size=1), st.data())
def test_soundness_is_judged_the_same_in_pieces(edges, data):
    adjacency = compress([np.array(edges).T], 6)
    changed = data.draw(st.sampled_from(adjacency))
    changed[data.draw(st.integers(0, len(changed) - 1))] = data.draw(st.integers(-1, 5))
    offsets, sources = (array.tolist() for array in adjacency)
    lists = [sources[offsets[v] : offsets[v + 1]] for v in range(6)]
    is_sound = offsets == sorted(offsets) and (offsets[0], offsets[-1]) == (0, len(sources))
    is_sound &= all(heard == sorted(heard) for heard in lists) and set(sources) <= set(range(5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topology, "_PIECE", data.draw(st.integers(1, 9)))
        assert adjacency.is_sound(5) == is_sound


def test_any_bytes_in_an_array_header_give_an_array_or_an_input_error():
    np.save("whole.npy", np.zeros((3, 2), np.float32))

    @given(mutations(Path("whole.npy").read_bytes()), st.sampled_from([None, (2,)]))
    def check(content, headerless_row):
        Path("array.npy").write_bytes(content)
        with suppress(InputError):
            assert np.array(map_array(Path("array.npy"), headerless_row)).nbytes <= len(content)

    assert map_array(Path("whole.npy")).tolist() == [[0, 0]] * 3
    check()


@pytest.mark.parametrize("has_checksums", [True, False])
def test_any_bytes_in_a_shared_manifest_give_a_dataset_or_an_input_error(
    igbh, in_shared_memory, has_checksums
):
    if not has_checksums:
        strip_checksums(in_shared_memory)

    assert_same_dataset(SharedDataset("a"), IGBH(igbh, feature_dtype="int8"))

    @given(mutations((file := in_shared_memory / "manifest.json").read_bytes()))
    def check(content):
        file.write_bytes(content)
        with suppress(InputError):
            dataset = SharedDataset("a")
            NeighbourSampler(dataset.graph, dataset.task.node_type).sample(dataset.task.query_nodes)
            if has_checksums:
                assert_same_dataset(dataset, IGBH(igbh, feature_dtype="int8"))

    check()


def test_any_bytes_in_a_prepared_manifest_give_a_list_of_parts_or_an_input_error(igbh_copy):
    strip_checksums(prepare(**OPTIONS))  # which would catch nearly every change
    dataset, file = opened(), Path("store/manifest.json")
    parts = dataset.parts()
    assert (dataset.store.missing(parts), dataset.store.damaged(parts)) == ([], [])

    @given(mutations(file.read_bytes()))
    def check(content):
        file.write_bytes(content)
        with suppress(InputError):
            missing, damaged = dataset.store.missing(parts), dataset.store.damaged(parts)
            assert not damaged
            assert all(part in parts for part in missing)

    check()
    shutil.rmtree("store")
