"""Which threads predict and respond, and that none of them starts cold in a timed run."""

import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rgat_bench import IGBH, RunError, run
from rgat_bench.analysis.bench_settings import BenchSettings
from rgat_bench.analysis.trials import Trial
from rgat_bench.harness.accuracy_log import read_answers
from rgat_bench.tools.bench import _run_rounds
from tests.support import PROGRAM, flags


@pytest.fixture
def options(small):
    return small | {"device": "cpu", "max_batchsize": 4}


@pytest.mark.parametrize("response_thread", [False, True])
def test_a_response_thread_takes_the_answers_off_the_backends_threads(options, response_thread):
    backend = {"backend": "tests.plugins:NotesWhoReads", "response_thread": response_thread}
    run(**options, **backend, accuracy=True)
    assert set(Path("readers.txt").read_text().split()) == {str(not response_thread)}
    dataset = IGBH(options["dataset_path"])
    indices, classes = read_answers(Path("output/mlperf_log_accuracy.json"))
    assert sorted(indices) == list(range(200))
    assert (classes == dataset.task.query_nodes[indices] % 4).all()


@pytest.mark.parametrize("backend", ["AnswersTooFew", "Raises"])
def test_a_failure_beside_a_response_thread_ends_the_run(options, backend):
    with pytest.raises(RunError):
        run(**options, backend=f"tests.plugins:{backend}", response_thread=True, count=2_000)


def test_the_threads_that_warmed_up_are_those_that_serve(options):
    result = run(**options, backend="tests.plugins:CountsItsThreads", time=0.3)
    assert result.backend["threads"] == "4"


def test_bench_repeats_a_run_that_was_too_short_to_show_the_rate(monkeypatch):
    counts = []

    def overlapping_eight_batches(count, **options):
        """Starting takes half a second, and then eight batches of 100 take a tenth."""
        counts.append(count)
        rate = count / (0.5 + math.ceil(count / 800) / 10)
        return Trial(SimpleNamespace(samples_per_second=rate), None)

    monkeypatch.setattr("rgat_bench.analysis.trials.own_trial", overlapping_eight_batches)
    settings = BenchSettings.of({"backends": "null", "batch_sizes": 100, "repeats": 2, "time": 10})
    (trials,) = _run_rounds(settings, lambda _: {}, settings.configurations()).values()
    assert len(trials) == 2 < len(counts) - 1
    assert all(trial.performance.samples_per_second > 0.85 * 8_000 for trial in trials)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_threads_grow_as_the_cores_do(golden, backend):
    Path("sitecustomize.py").write_text("import os; os.sched_getaffinity = lambda _: range(32)")
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    variables["PYTHONPATH"] = os.pathsep.join([str(Path.cwd()), *sys.path])
    options = golden.options | {"backend": backend, "device": "cpu", "count": 4096}
    program, most = psutil.Popen([*PROGRAM, *flags(options)], env=variables), 0
    while program.poll() is None:
        with suppress(psutil.Error):
            most = max([most, *(each.num_threads() for each in program.children(recursive=True))])
        time.sleep(0.02)
    assert program.returncode == 0
    assert 32 <= most <= 4 * 32
