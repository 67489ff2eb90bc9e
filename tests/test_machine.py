"""The product starts on other people's machines, within their limits, or says at once why not."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rgat_bench import Backend, InputError, doctor, machine, run
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.cli.main import main
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.engine.workers import local
from rgat_bench.files import folders
from rgat_bench.host import hardware
from tests.support import ROOT

MB = 10**6
CGROUPS = {
    "version 2, limited above": {
        "membership": "0::/pod/ours",
        "pod/memory.max": 900 * MB,
        "pod/memory.current": 700 * MB,
        "pod/memory.stat": f"anon 1\nactive_file {100 * MB}\ninactive_file {200 * MB}",
        "pod/cpu.max": "50000 100000",
        "pod/ours/memory.max": "max",
        "pod/ours/cpu.max": "max 100000",
    },
    "version 1, at the root": {
        "membership": "4:memory:/docker/ours\n3:cpu,cpuacct:/docker/ours\n1:name=systemd:/",
        "memory/memory.limit_in_bytes": 900 * MB,
        "memory/memory.usage_in_bytes": 700 * MB,
        "memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {300 * MB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 100000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    },
}


def in_container(monkeypatch, files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(machine, "_CGROUPS", Path())


@pytest.mark.parametrize("name", CGROUPS)
def test_a_containers_limits_size_threads_and_memory(monkeypatch, golden, name):
    in_container(monkeypatch, CGROUPS[name])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert (machine.total_memory(), machine.free_memory()) == (900 * MB, 500 * MB)
    assert resolve(EngineSettings.of(golden.options | {"device": "cpu"})).request.threads == 1
    assert hardware.describe_system(None)["memory"] == "1 GB"
    machine.require_memory(500 * MB, "a table")
    with pytest.raises(InputError, match=r"500\.0 MB is free"):
        machine.require_memory(500 * MB + 1, "a table")


def test_a_group_without_limits_leaves_the_hosts(monkeypatch):
    files = {"membership": "3:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    in_container(monkeypatch, files)
    assert machine.usable_cores() == len(os.sched_getaffinity(0))
    assert machine.total_memory() == psutil.virtual_memory().total


SAMPLING = """
import numpy as np
from rgat_bench.graph.topology import ONLY_RELATION, Graph, compress
from rgat_bench.sampling.sampler import NeighbourSampler
graph = Graph({"node": 2}, {ONLY_RELATION: compress([(np.array([1]), np.array([0]))], 2)})
assert NeighbourSampler(graph, "node").sample([0]).nodes["node"].tolist() == [0, 1]
"""


def python(program, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | variables
    return subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )


@pytest.mark.long
def test_an_emptied_kernel_cache_is_compiled_again():
    assert not python(SAMPLING, NUMBA_CACHE_DIR="kernels").returncode
    for damaged in "*.nbi", "*.nbc":
        for file in (files := list(Path("kernels").rglob(damaged))):
            file.write_bytes(b"")
        assert not python(SAMPLING, NUMBA_CACHE_DIR="kernels").returncode
        assert min(file.stat().st_size for file in files)


@pytest.mark.parametrize("writable", ["ours", "nowhere"])
@pytest.mark.long
def test_kernels_run_where_numba_can_write_nothing(writable):
    read_only = """
from numba.core import caching
def refuse(locator, make=caching._CacheLocator.ensure_cache_path):
    if "ours" not in locator.get_cache_path():
        raise PermissionError
    make(locator)
caching._CacheLocator.ensure_cache_path = refuse
"""
    done = python(read_only + SAMPLING, RGAT_BENCH_CACHE=writable)
    assert not done.returncode, done.stderr
    assert bool(list(Path().rglob("*.nbi"))) == (writable == "ours")


def test_the_kernels_cache_key_has_the_aggregators_numbers():
    from rgat_bench.backends.fused.cpu.kernels.compiling import DRIVER_SOURCES

    assert b"Aggregator.MEAN: _MEAN" in DRIVER_SOURCES


def test_a_home_that_cannot_be_written_gets_a_private_temporary_cache(monkeypatch, tmp_path):
    Path("home").touch()
    monkeypatch.delenv("RGAT_BENCH_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home/.cache"))
    monkeypatch.setattr(folders, "_LASTING_TEMPORARY_FOLDERS", [tmp_path], raising=False)
    with folders.locked_cache("demo") as folder:
        assert (folder.parents[1], folder.parent.stat().st_mode & 0o777) == (tmp_path, 0o700)


def test_windows_is_told_at_once(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert main([]) == 2
        with pytest.raises(InputError, match="WSL"):
            doctor()
    assert "needs Linux or macOS" in capsys.readouterr().err


@pytest.mark.slow
def test_a_missing_loadgen_is_named_with_the_way_to_get_it():
    program = "import sys; sys.modules['mlperf_loadgen'] = None; from rgat_bench.cli.main import *"
    done = python(f"{program}; sys.exit(main(['bench']))")
    assert (done.returncode, "pip install mlcommons-loadgen" in done.stderr) == (2, True)


def test_an_arm_cpu_is_named_by_lscpu(monkeypatch, tmp_path):
    Path("cpuinfo").write_text("processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd4f\n")
    Path("lscpu").write_text("#!/bin/sh\necho 'Vendor ID:    ARM\n  Model name:   Neoverse-V2'")
    Path("lscpu").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(hardware, "_CPU_INFO", Path("cpuinfo"), raising=False)
    assert hardware.describe_system(None)["cpu"] == "Neoverse-V2"


@pytest.mark.slow
def test_workers_start_where_a_process_cannot_be_pinned(monkeypatch, golden):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(os, "sched_setaffinity")
    monkeypatch.setattr("rgat_bench.host.isolation.subprocess", subprocess)
    settings = EngineSettings.of(golden.options | {"workers": 1, "device": "cpu"})
    pool = local.local_pool(resolve(settings), Stopwatch())
    try:
        found = pool.predict(golden.dataset.query_nodes[:8])
    finally:
        pool.close()
    assert found.tolist() == golden.logits[:8].argmax(1).tolist()


@pytest.mark.slow
def test_a_local_ray_cluster_turns_away_a_process_without_its_token(golden):
    pytest.importorskip("ray")

    class AsksRay(Backend):
        def __init__(self, workload):
            import ray

            address = ray.get_runtime_context().gcs_address
            program = (
                f"import ray; ray._raylet.GcsClient({address!r}).internal_kv_keys(b'', None, 5)"
            )
            plain = {name: v for name, v in os.environ.items() if not name.startswith("RAY_AUTH")}
            self.statuses = [
                subprocess.run([sys.executable, "-c", program], env=each, timeout=100).returncode
                for each in (os.environ, plain | {"RAY_AUTH_MODE": "disabled"})
            ]

        def predict(self, seeds):
            return seeds * 0

        def describe(self):
            return {"let in": str([not status for status in self.statuses])}

    result = run(**golden.options, backend=AsksRay, ray_address="local", count=8, device="cpu")
    assert result.backend["let in"] == "[True, False]"
