"""The product starts on other people's machines, within their limits, or says at once why not."""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rgat_bench import Backend, InputError, doctor, generate, run
from rgat_bench.backends.base import Batch
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.cli.main import main
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.engine.workers import local
from rgat_bench.files import folders
from rgat_bench.graph import paging
from rgat_bench.host import hardware, limits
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
        file = Path("proc/self/cgroup") if name == "membership" else Path("sys/fs/cgroup", name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content}\n")
    monkeypatch.setenv(limits.ROOT_VARIABLE, str(Path.cwd()))


@pytest.mark.parametrize("name", CGROUPS)
def test_a_containers_limits_size_threads_and_memory(monkeypatch, golden, name):
    in_container(monkeypatch, CGROUPS[name])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert (limits.total_memory(), limits.free_memory()) == (900 * MB, 500 * MB)
    assert resolve(EngineSettings.of(golden.options | {"device": "cpu"})).config.threads == 1
    assert hardware.describe_system(None)["memory"] == "1 GB"
    limits.require_memory(500 * MB, "a table")
    with pytest.raises(InputError, match=r"500\.0 MB is free"):
        limits.require_memory(500 * MB + 1, "a table")


def test_a_group_without_limits_leaves_the_hosts(monkeypatch):
    files = {"membership": "3:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    in_container(monkeypatch, files)
    assert limits.usable_cores() == len(os.sched_getaffinity(0))
    assert limits.total_memory() == psutil.virtual_memory().total


def python(program, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | variables
    return subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )


CONSTANT = 0x1122334455667788
KERNEL = f"""
from rgat_bench.host.compiled import kept_kernel

@kept_kernel()
def add(number):
    return number + {CONSTANT}
"""


def added(**variables):
    """Calls a kept kernel in a new process."""
    if not Path("own.py").exists():
        Path("own.py").write_text(KERNEL)
    done = python("import own; print(own.add(0))", NUMBA_CACHE_DIR="kernels", **variables)
    return int(done.stdout or 0)


@pytest.mark.slow
def test_an_emptied_kernel_cache_is_compiled_again():
    assert added() == CONSTANT
    for damaged in "*.nbi", "*.nbc":
        (file,) = Path("kernels").rglob(damaged)
        file.write_bytes(b"")
        assert added() == CONSTANT
        assert file.stat().st_size


@pytest.mark.slow
def test_a_kernel_with_a_flipped_bit_is_compiled_again():
    assert added() == CONSTANT
    (file,) = Path("kernels").rglob("*.nbc")
    right, wrong = (each.to_bytes(8, "little") for each in (CONSTANT, CONSTANT ^ 1))
    assert right in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(right, wrong))
    assert added() == CONSTANT


@pytest.mark.slow
def test_another_cpus_kernel_under_our_name_is_compiled_again():
    """Two hosts that share a cache and compile at once both take the first free name."""
    assert added() == added(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == CONSTANT
    ours, theirs = sorted(Path("kernels").rglob("*.nbc"))
    ours.write_bytes(theirs.read_bytes())
    assert added() == CONSTANT
    assert ours.read_bytes() != theirs.read_bytes()


@pytest.mark.slow
def test_a_predictor_works_under_gevent():
    pytest.importorskip("gevent")
    program = """
from gevent import monkey; monkey.patch_all()
import faulthandler; faulthandler.dump_traceback_later(200, exit=True)
import gevent, torch, rgat_bench
from tests.users import plain_graph, sage, whole_graph_output
data, module = plain_graph(), sage()
with rgat_bench.Predictor(dataset=data, model=module, backend="fused", device="cpu") as predictor:
    calls = gevent.joinall([gevent.spawn(predictor.predict, range(150)) for _ in range(4)])
rgat_bench.predict(dataset=data, model=module, output="logits.npy", device="cpu")
for call in calls:
    torch.testing.assert_close(call.get(), whole_graph_output(module, data))
"""
    done = python(program)
    assert not done.returncode, done.stderr


@pytest.mark.skipif(not psutil.LINUX, reason="it reads the process's mappings")
def test_rows_are_read_ahead_where_huge_pages_are_off(monkeypatch):
    class NotesWhatIsInMemory(Backend):
        def __init__(self, workload):
            maps = psutil.Process().memory_maps()
            (own,) = (each for each in maps if each.path == str(features.resolve()))
            shares.append(own.rss / features.stat().st_size)

        def predict(self, seeds):
            return seeds

    shares, folder = [], generate("wide", scale=0.05, features=2048)
    features = folder / "paper/node_feat.npy"
    monkeypatch.setattr(paging, "_advise", lambda *_: 0)
    options = {"random_weights": True, "backend": NotesWhatIsInMemory, "device": "cpu"}
    Engine(
        resolve(EngineSettings.of({"dataset_path": folder} | options), owns_process=True)
    ).close()
    assert shares[0] > 0.99


def test_macos_leaves_mapped_files_out_of_private_memory(monkeypatch):
    def proc_pid_rusage(pid, version, usage):
        usage[8], usage[9] = 900 * MB, 5 * MB  # ri_resident_size and ri_phys_footprint

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    assert limits.private_memory() == 5 * MB


def test_macos_may_refuse_to_signal_a_group_that_has_exited(monkeypatch, golden):
    def killpg(group, number, real=os.killpg):
        with suppress(ProcessLookupError):
            real(group, number)
        raise PermissionError

    monkeypatch.setattr(os, "killpg", killpg)
    assert run(**golden.options, accuracy=True, device="cpu").accuracy_results.good == 48


@pytest.mark.slow
def test_compiled_code_reads_the_clock_that_python_does_on_macos():
    program = """
import time
time.CLOCK_UPTIME_RAW = time.CLOCK_REALTIME  # stands in for a clock that is far from the monotonic
from numba import njit
from rgat_bench.backends.fused.cpu.native import nanoseconds
assert abs(njit(lambda: nanoseconds())() - time.time_ns()) < 1e12
"""
    done = python(program, NUMBA_CACHE_DIR="kernels")
    assert not done.returncode, done.stderr


def test_the_kernels_cache_key_covers_every_module_that_compiled_code_comes_from():
    from rgat_bench.backends.fused.cpu import driver, tasks, team
    from rgat_bench.backends.fused.cpu.kernels.compiling import DRIVER_SOURCES
    from rgat_bench.host.compiled import code_in

    waiting, seen = [driver, tasks, team], set()
    while waiting:
        if (module := waiting.pop()) not in seen:
            seen.add(module)
            assert code_in(module.__file__) in DRIVER_SOURCES, module
            text = Path(module.__file__).read_text()
            names = re.findall(
                r"from (rgat_bench\.(?:backends\.fused|sampling|graph\.pat)\S*)", text
            )
            waiting += [sys.modules[name] for name in names if not name.endswith(".cpu")]
    assert len(seen) > 20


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


def test_nothing_tells_users_to_install_this_package_from_an_index():
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("rgat_bench/**/*.py")]
    assert not [file for file in files if re.search(r"install '?rgat.bench", file.read_text())]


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
        found = pool.answer_batch(Batch(golden.dataset.task.query_nodes[:8]))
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
