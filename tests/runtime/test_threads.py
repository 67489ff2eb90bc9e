"""Which threads predict and respond, and that none of them starts cold in a timed run."""

from pathlib import Path

import pytest

from rgat_bench import IGBH, RunError, bench, run
from rgat_bench.harness.accuracy_log import read_answers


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
    assert (classes == dataset.query_nodes[indices] % 4).all()


@pytest.mark.parametrize("backend", ["AnswersTooFew", "Raises"])
def test_a_failure_beside_a_response_thread_ends_the_run(options, backend):
    with pytest.raises(RunError):
        run(**options, backend=f"tests.plugins:{backend}", response_thread=True, count=2_000)


@pytest.mark.slow
def test_bench_finds_the_rate_of_a_backend_whose_threads_start_slowly(options):
    del options["max_batchsize"]
    backend = "tests.plugins:StartsEachThreadSlowly"
    (row,) = bench(**options, backends=backend, batch_sizes=4, repeats=1, time=1).rows
    assert 1_000 < row.median <= 1_600
