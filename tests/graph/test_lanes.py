"""Parts are prepared several at once, and are the same as if they had been made in turn."""

import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from rgat_bench import IGBH
from rgat_bench.graph import prepared_dataset
from rgat_bench.graph.stores.prepared import PreparedStore, StorePart
from rgat_bench.host.parallel import steps_of_all


def test_eight_lanes_write_the_bytes_that_one_does(igbh, monkeypatch):
    stores = []
    for cores in (1, 8):
        monkeypatch.setattr(prepared_dataset, "usable_cores", lambda cores=cores: cores)
        options = {"prepared": f"of {cores}", "feature_dtype": "int8", "memory_limit": 2 * 10**9}
        dataset = IGBH(igbh.parents[1], **options)
        assert dataset._memory_per_lane == 2 * 10**9 // cores
        dataset.verify()
        files = (file for file in Path(f"of {cores}").rglob("*") if file.is_file())
        stores.append({file.parts[1:]: file.read_bytes() for file in files})
    assert len(stores[0]) > 40
    assert stores[0] == stores[1]


@pytest.mark.parametrize(("free", "at_once"), [(10**6, 3), (2300, 2), (1300, 1)])
def test_only_as_many_parts_are_sorted_at_once_as_the_disk_has_room_for(monkeypatch, free, at_once):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    threads, meeting = set(), threading.Barrier(at_once)

    def write(folder):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            meeting.wait(10)
        yield 100

    parts = [StorePart(name, {}, 100, write, lambda *_: True, scratch=1000) for name in "abc"]
    PreparedStore(Path("store"), Path(), lanes=8).ensure(parts)
    assert len(threads) == at_once


def test_an_error_in_one_job_ends_the_others_before_it_is_raised():
    has_begun, log = threading.Event(), []

    def endless():
        has_begun.set()
        try:
            while True:
                yield
        finally:
            log.append("ended")

    def failing():
        yield has_begun.wait()
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="the disk is full"):
        list(steps_of_all([endless(), failing()], lanes=2))
    assert log == ["ended"]
