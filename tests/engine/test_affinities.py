"""Stand-ins for large machines get the right workers, cores and memory."""

import pytest

from rgat_bench import InputError
from rgat_bench.engine.affinities import for_each_gpu, for_each_node, in_equal_shares
from rgat_bench.host import numa
from rgat_bench.host.hardware import describe_system
from rgat_bench.host.machine import Machine
from tests.machines import (
    CONTAINER,
    EIGHT_GPUS,
    EPYC,
    GIB,
    GRAVITON,
    WITH_CXL,
    XEON,
    stand_in,
)


def test_a_xeons_six_unequal_nodes_each_get_a_worker_with_their_own_cores(monkeypatch):
    machine = stand_in(monkeypatch, **XEON)
    workers = for_each_node(machine)
    assert [(each.node, each.threads) for each in workers] == list(enumerate([86, 86, 84] * 2))
    assert set(workers[2].cpus) == {*range(86, 128), *range(342, 384)}
    assert numa.shared_nodes() == [0, 1, 2, 3, 4, 5]
    facts = describe_system(None)
    assert (facts["sockets"], facts["physical_cores"], facts["cores"]) == ("2", "256", "512")
    assert facts["numa_nodes"] == "4 of 43 cores and 412 GB, 2 of 42 cores and 412 GB"


def test_as_many_threads_as_the_largest_node_has_cores_use_one_thread_of_each_core(monkeypatch):
    machine = stand_in(monkeypatch, **XEON)
    workers = for_each_node(machine, threads=43)
    assert [each.threads for each in workers] == [43, 43, 42] * 2
    assert [cpu for each in workers for cpu in each.cpus] == list(range(256))
    with pytest.raises(InputError, match="the largest has 86"):
        for_each_node(machine, threads=87)


def test_an_epyc_gets_a_worker_for_each_socket(monkeypatch):
    machine = stand_in(monkeypatch, **EPYC)
    assert [(each.node, each.threads) for each in for_each_node(machine)] == [(0, 192), (1, 192)]
    assert describe_system(None)["caches"] == "L1: 192 x 48 KiB, L3: 24 x 32,768 KiB"


def test_a_number_of_workers_shares_the_cpus_equally_and_keeps_nodes_and_cores_whole(monkeypatch):
    workers = in_equal_shares(stand_in(monkeypatch, **EPYC), 4)
    assert [(each.node, each.threads) for each in workers] == [(0, 96), (0, 96), (1, 96), (1, 96)]
    assert set(workers[1].cpus) == {*range(48, 96), *range(240, 288)}
    assert [each.node for each in in_equal_shares(Machine.read(), 3)] == [0, None, 1]


def test_a_graviton_is_one_node(monkeypatch):
    (worker,) = for_each_node(stand_in(monkeypatch, **GRAVITON))
    assert (worker.cpus, worker.threads) == (list(range(96)), 96)


def test_each_gpu_gets_a_quarter_of_its_own_nodes_cores(monkeypatch):
    workers = for_each_gpu(stand_in(monkeypatch, **EIGHT_GPUS), 8)
    assert [(w.gpu, w.node, w.threads) for w in workers] == [(n, n // 4, 28) for n in range(8)]
    assert set(workers[5].cpus) == {*range(70, 84), *range(182, 196)}


def test_visible_gpus_are_numbered_as_cuda_numbers_them(monkeypatch):
    stand_in(monkeypatch, **EIGHT_GPUS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6, GPU-1f,7")
    workers = for_each_gpu(Machine.read(), 3)
    assert [(w.gpu, w.node, w.threads) for w in workers] == [(0, 1, 56), (1, 0, 112), (2, 1, 56)]


@pytest.mark.parametrize("change", [{"gpus": 8 * [-1]}, {"cpus": "0-55"}])
def test_gpus_whose_nodes_are_unknown_or_out_of_reach_share_all_cores(monkeypatch, change):
    machine = stand_in(monkeypatch, **EIGHT_GPUS | change)
    workers = for_each_gpu(machine, 8)
    assert [each.gpu for each in workers] == list(range(8))
    assert [cpu for each in workers for cpu in each.cpus] == machine.cpus


def test_a_node_with_memory_and_no_cores_gets_no_worker_and_no_features(monkeypatch):
    machine = stand_in(monkeypatch, **WITH_CXL)
    assert [each.node for each in for_each_node(machine)] == numa.shared_nodes() == [0, 1]
    assert machine.memory_bytes == 3072 * GIB


def test_a_node_with_cores_and_no_memory_gets_a_worker_and_no_policy(monkeypatch):
    machine = stand_in(monkeypatch, nodes=[(0, 8, 64), (0, 8, 0)])
    assert [(each.node, each.threads) for each in for_each_node(machine)] == [(0, 8), (None, 8)]
    assert numa.shared_nodes() == [0]


def test_a_container_has_only_its_part_of_one_node(monkeypatch):
    machine = stand_in(monkeypatch, **CONTAINER)
    assert [(each.node, each.threads) for each in for_each_node(machine)] == [(1, 32)]
    assert (machine.sockets, len(machine.cores), machine.memory_bytes) == (1, 16, 64 * GIB)
    assert (numa.shared_nodes(), machine.shared_memory.size_bytes) == ([1], 64 << 20)


@pytest.mark.parametrize(("quota", "threads"), [(8, [8]), (100, [50, 50])])
def test_a_quota_of_cpu_time_takes_only_the_nodes_that_it_can_fill(monkeypatch, quota, threads):
    machine = stand_in(monkeypatch, **XEON, cpu_max=f"{quota}00000 100000")
    assert [each.threads for each in for_each_node(machine)] == threads


def test_without_linuxs_files_the_machine_is_one_node(monkeypatch):
    monkeypatch.setenv("RGAT_BENCH_TEST_ROOT", "nothing")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2})
    machine = Machine.read()
    assert [each.threads for each in for_each_node(machine)] == [3]
    assert machine.shared_memory is machine.huge_pages is None
