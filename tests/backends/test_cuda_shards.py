"""Features spread over workers: on one GPU or more, or else in Triton's interpreter."""

import multiprocessing
import re
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

pytest.importorskip("triton")

from rgat_bench import InputError, run
from rgat_bench.backends.fused.cuda.backend import FusedCudaBackend
from rgat_bench.backends.fused.cuda.shards import part_sizes
from rgat_bench.backends.peers import Member, MemberWorkload, Peers
from rgat_bench.graph.stores.shared import shared_memory_folder
from rgat_bench.harness.accuracy_log import read_answers
from rgat_bench.host.limits import usable_cores
from tests.support import DEVICE, ROOT, large_case, logits_of


@given(st.integers(1, 10**9), st.integers(0, 10**9), st.integers(1, 16), st.floats(0, 1))
def test_every_row_has_a_place_and_copies_push_none_to_the_host(total, room, cards, hot_share):
    hot, *on_cards, cold = part_sizes(total, room, Member(0, cards, Path(), hot_share))
    assert min(hot, cold, *on_cards) >= 0
    assert hot + sum(on_cards) + cold == total
    assert hot + max(on_cards) <= room
    assert cold == max(0, total - cards * room)
    assert hot <= round(hot_share * total)


def as_a_worker(edges_a_node, feature_dtype, card_bytes, member):
    workload, seeds = large_case(edges_a_node, feature_dtype=feature_dtype, gpu_memory=card_bytes)
    backend = FusedCudaBackend(MemberWorkload(**vars(workload), member=member))
    logits = logits_of(backend, seeds + member.number)
    maps = psutil.Process().memory_maps(grouped=False)
    files = {each.path for each in maps if each.path.startswith(str(shared_memory_folder()))}
    Peers(
        member._replace(meeting_file=member.meeting_file.with_name("end")), DEVICE
    ).wait_for_all()  # others read our rows
    return member.number, logits, backend.describe(), files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edges_a_node", "feature_dtype", "megabytes", "expected"),
    [
        (2, "fp32", 16, {"copies"}),
        (2, "fp32", 5, {"host rows", "host graph"}),
        (40, "int8", 4, {"copies", "host graph"}),
        (2, "fp8", 2, {"host rows", "host graph"}),
    ],
)
def test_three_workers_answer_as_one_does(
    monkeypatch, tmp_path, edges_a_node, feature_dtype, megabytes, expected
):
    members = [Member(number, 3, tmp_path / "meeting", 0.05) for number in range(3)]
    work = partial(as_a_worker, edges_a_node, feature_dtype, megabytes * 10**6)
    monkeypatch.syspath_prepend(ROOT)
    context = multiprocessing.get_context("forkserver" if DEVICE == "cpu" else "spawn")
    with context.Pool(3) as pool:  # the first failure ends them all
        answers = list(pool.imap_unordered(work, members))
    workload, seeds = large_case(edges_a_node, feature_dtype=feature_dtype)
    alone = FusedCudaBackend(workload)
    for number, logits, facts, files in answers:
        assert_allclose(logits, logits_of(alone, seeds + number), atol=1e-5)
        copied, own, cold = map(int, re.findall(r"\d+", facts["shard"].replace(",", "")))
        found = {"copies": copied, "host rows": cold, "host graph": "host" in facts["graph"]}
        assert {name for name, is_so in found.items() if is_so} == expected
        assert 0 < own <= 40_000 / 3 + 1
        assert files == answers[0][3] != set()  # they map one copy between them


def test_a_pinned_copy_that_memory_cannot_hold_is_refused(tmp_path):
    peers = Peers(Member(0, 1, tmp_path / "meeting", 0), DEVICE)
    with pytest.raises(InputError, match=r"the graph needs .* of memory and .* is free"):
        peers.on_the_host(2 * psutil.virtual_memory().total, "the graph")


@pytest.mark.skipif(usable_cores() < 2, reason="two workers need two cores")
@pytest.mark.slow
def test_a_sharded_run_gives_the_answers_of_one_worker(small, monkeypatch):
    monkeypatch.setenv("CARD_BYTES", str(5 * 10**6))
    options = small | {"accuracy": True, "count": 16, "max_batchsize": 4, "fanouts": "3,2,1"}
    options |= {"sampling": "disjoint", "device": DEVICE}
    run(**options, output="one")
    backend = "tests.plugins:interpreted" if DEVICE == "cpu" else "fused"
    result = run(**options, backend=backend, workers=2, shard_features=True, output="two")
    assert "rows copied to every GPU" in result.backend["shard"]
    one, two = (read_answers(Path(n, "mlperf_log_accuracy.json")) for n in ("one", "two"))
    assert dict(zip(*one, strict=True)) == dict(zip(*two, strict=True))
    assert len(np.unique(one[1])) > 1
