"""Worker processes, and a real Ray cluster of two nodes on loopback."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from rgat_bench import IGBH, InputError, bench, run, train
from rgat_bench.harness.accuracy_log import read_answers
from rgat_bench.host.limits import usable_cores
from rgat_bench.submission.system import describe
from tests.support import PROGRAM, ROOT, flags, hung_processes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(usable_cores() < 2, reason="two workers need two cores"),
]

_CLUSTER = """
import sys
from ray.cluster_utils import Cluster
size = {"num_cpus": 1, "object_store_memory": 10**8}
cluster = Cluster(True, head_node_args={"include_dashboard": False, **size})
raylet = cluster.add_node(**size).all_processes["raylet"][0].process
print(cluster.address, raylet.pid, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(autouse=True, scope="module")
def ray_on_loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        yield


@contextmanager
def two_nodes():
    """Gives the address, and the second node's raylet."""
    pytest.importorskip("ray")
    with TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": str(ROOT), "RAY_TMPDIR": folder}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", _CLUSTER], env=environment, **pipes
        ) as cluster:
            address, raylet = cluster.stdout.readline().split()
            assert address.startswith("127.0.0.1:")
            yield address, psutil.Process(int(raylet))


@pytest.fixture(scope="module")
def address():
    with two_nodes() as (address, _):
        yield address


def on_the_cluster(options, request):
    """A `ray_address` of True stands for the two nodes, which start only if a test needs them."""
    if options.get("ray_address") is True:
        return options | {"ray_address": request.getfixturevalue("address")}
    return options


def answers(**options):
    result = run(
        **options, accuracy=True, device="cpu", sampling="disjoint", seed=3, max_batchsize=7
    )
    indices, classes = read_answers(Path("output/mlperf_log_accuracy.json"))
    return result, classes[indices.argsort()].tolist()


@contextmanager
def mid_run(small, *arguments):
    """Gives the program, and its workers once both are inside a batch that never ends."""
    backend = "--backend=tests.plugins:Hangs", "--max-batchsize=1", "--count=1000", "--device=cpu"
    command = [*PROGRAM, *flags(small), *backend, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as program:
        try:
            workers = hung_processes(program, 2)
            yield program, workers
        finally:
            program.kill()
    _, alive = psutil.wait_procs(workers, timeout=5)
    with suppress(psutil.NoSuchProcess):
        assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert not list(Path("output").iterdir())


def test_every_way_of_scaling_gives_the_same_answers(small, address):
    _, alone = answers(**small)
    assert len(set(alone)) > 1
    assert answers(**small, workers=2)[1] == alone
    result, spread = answers(**small, ray_address=address)
    assert spread == alone
    assert (result.backend["workers"], describe(result)["number_of_nodes"]) == ("2", "2")
    result, sharded = answers(**small, ray_address=address, shard_features=True)
    assert sharded == alone
    assert float(re.search(r"([\d.]+) kB fetched", result.backend["shard"])[1]) > 0


@pytest.mark.parametrize(
    "way",
    [
        {"workers": 2, "backend": "static"},
        {"ray_address": "local", "workers": 2},
        {"ray_address": True, "shard_features": True},
        {"ray_address": True, "shard_features": True, "backend": "pyg"},
    ],
    ids=["workers", "ray", "sharded", "sharded-pyg"],
)
@pytest.mark.slow
def test_the_golden_case(golden, way, request):
    result, classes = answers(**golden.options, **on_the_cluster(way, request))
    assert result.accuracy_results.good == 48
    assert classes == golden.logits.argmax(1).tolist()


@pytest.mark.parametrize("scenario", ["Offline", "Server", "SingleStream", "MultiStream"])
@pytest.mark.slow
def test_workers_serve_every_scenario(small, scenario):
    options = {"backend": "tests.plugins:Overlapping", "scenario": scenario, "device": "cpu"}
    run(**small, **options, workers=2, accuracy=True, max_batchsize=64)
    indices, classes = read_answers(Path("output/mlperf_log_accuracy.json"))
    nodes = IGBH(small["dataset_path"]).query_nodes
    assert classes.tolist() == nodes[indices].tolist()
    if scenario == "Offline":  # 200 samples finish evenly, not as 64, 64, 64 and 8
        batches = Path("batches.txt").read_text().splitlines()
        assert [len(batch.split()) for batch in batches[-4:]] == [50] * 4


@pytest.mark.slow
def test_bench_measures_the_workers_together(small):
    options = {"backends": "tests.plugins:Steady", "batch_sizes": [4], "repeats": 1, "time": 1}
    (row,) = bench(**small, **options, workers=2, device="cpu").rows
    assert (row.batch, len(row.samples_per_second)) == (4, 1)
    assert row.matrix_share is None  # the ceilings are one process's


@pytest.mark.parametrize("victim", ["worker", "program"])
def test_a_killed_worker_or_an_interrupt_ends_the_run_and_every_worker(small, victim):
    with mid_run(small, "--workers=2") as (program, workers):
        first, second = (set(worker.cpu_affinity()) for worker in workers)
        assert not first & second
        if victim == "program":
            program.send_signal(signal.SIGINT)
            assert program.wait(timeout=5) == 130
            return
        workers[1].kill()
        assert program.wait(timeout=10) == 1
        assert (
            f"(process {workers[1].pid}): the process was killed by SIGKILL"
            in program.stderr.read()
        )


@pytest.mark.slow
def test_a_killed_ray_node_ends_the_run(small):
    with (
        two_nodes() as (address, raylet),
        mid_run(small, f"--ray-address={address}") as (program, _),
    ):
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert program.wait(timeout=30) == 1
        assert re.search(r"failed: worker \d \(node 127.0.0.1, \w+\): \w", program.stderr.read())


@pytest.mark.slow
def test_a_killed_shard_ends_the_run_without_colour_in_a_pipe(small):
    pytest.importorskip("ray")
    sharded = "--ray-address=local", "--workers=2", "--shard-features", "--device=cpu"
    command = [*PROGRAM, *flags(small), *sharded, "--count=1000000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, **pipes) as program:
        try:
            assert any("Expect the run" in line for line in program.stdout)
            children = program.children(recursive=True)
            next(child for child in children if child.name().startswith("ray::Worker")).kill()
            printed, _ = program.communicate(timeout=30)
        finally:
            with suppress(psutil.NoSuchProcess):
                program.kill()
    assert program.returncode == 1
    assert re.search(r"failed: .*worker \d \(node 127.0.0.1", printed)
    assert "\x1b" not in printed
    assert not list(Path("output").iterdir())


def test_a_worker_with_another_checkpoint_is_refused(small, monkeypatch):
    """The run's own process and its workers start in different folders, as if on two machines."""
    Path("away").mkdir()
    shutil.copy(small["model_path"], "model.pt")
    train(dataset_path=small["dataset_path"], output="away/model.pt", hidden=4, epochs=1)
    Path("sitecustomize.py").write_text(
        "import os\nif os.environ.get('STARTED'): os.chdir('away')\nos.environ['STARTED'] = '1'"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setattr("rgat_bench.host.isolation.subprocess", subprocess)  # not a fork
    with pytest.raises(InputError, match=r"worker 0 .* differ in their checkpoint$"):
        run(**small | {"model_path": "model.pt"}, workers=2, count=10, device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 1000}, "more than the .* cores"),
        ({"ray_address": "local", "in_memory": True}, "share a `store`"),
        ({"workers": "many"}, "give auto, or a number"),
        ({"shard_features": True}, "needs `ray_address`"),
        ({"workers": 2, "backend": "null", "dtype": "int8"}, "null on cpu cannot do `dtype` int8"),
        ({"ray_address": True, "workers": 3}, "cannot place 3 workers"),
        ({"ray_address": True, "device": "cuda"}, "offers a GPU"),
        ({"ray_address": "local", "shard_features": True, "backend": "static"}, "needs `backend`"),
    ],
)
def test_what_cannot_be_done_is_refused(small, request, options, message):
    options = on_the_cluster(options, request)
    with pytest.raises(InputError, match=message):
        run(**small, **{"device": "cpu"} | options, count=10)
