"""The real command line."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from rgat_bench.cli.main import main
from tests.support import PROGRAM, flags, hung_processes


@pytest.fixture
def cli(capfd):
    def call(*arguments):
        return subprocess.CompletedProcess(arguments, main(arguments), *capfd.readouterr())

    return call


def test_generate_train_run_and_score(cli):
    data = ["--dataset", "igbh-dgl-small", "--dataset-path", "graph"]
    steps = [
        ["generate", "--output", "graph", "--size", "small", "--scale", "0.005", "--features", "8"],
        ["train", *data, "--output", "m.pt", "--hidden=8", "--epochs=1",
         "--num-classes=19", "--fanouts=3,2"],
        [*data, "--model-path", "m.pt", "--accuracy", "--output", "[run]"],
        ["accuracy", "--mlperf-accuracy-file", "[run]/mlperf_log_accuracy.json", "--num-classes=19",
         "--dataset-path", "graph", "--dataset-size", "small", "--output-file", "again.txt"],
    ]  # fmt: skip
    done = [cli(*step) for step in steps]
    assert [step.returncode for step in done] == [0] * 4, [step.stderr for step in done]
    assert Path("again.txt").read_text() == Path("[run]/accuracy.txt").read_text()
    assert "[run]" in done[2].stdout


def test_takes_every_flag_of_the_reference(cli, small):
    Path("my.conf").write_text("")
    done = cli(
        *flags(small), "--profile", "debug-dgl", "--backend", "fused", "--dataset", "igbh-dgl-tiny",
        "--layout", "COO", "--scenario", "MultiStream", "--max-batchsize", "2", "--threads", "1",
        "--model-name", "rgat", "--output", "out", "--qps", "5", "--dtype", "fp32",
        "--device", "cpu", "--user_conf", "my.conf", "--audit_conf", "my.conf", "--time", "60",
        "--count", "5", "--debug", "--performance-sample-count", "10", "--max-latency", "10",
        "--samples-per-query", "3",
    )  # fmt: skip
    assert done.returncode == 3, done.stderr  # five queries cannot last a minute
    assert "INVALID" in done.stdout
    assert "--qps has no effect in MultiStream" in done.stderr
    assert "samples_per_query : 3" in Path("out/mlperf_log_summary.txt").read_text()
    assert Path("out/mlperf_log_trace.json").stat().st_size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--scenario Ofline", "'Offline', 'Server'"),
        ("--max-batchsize 0", "--max-batchsize 0"),
        ("--qps nan", "--qps nan"),
        ("--fanouts 15,x", "--fanouts x"),
        ("--colour", "unrecognized arguments: --colour"),
        ("acuracy", "no command 'acuracy'"),
        ("train", "--output is required"),
        ("--find-peak-performance", "needs --scenario Server"),
        ("--profile fast", "unknown profile"),
        ("--backend fusd", "no backend 'fusd'"),
        ("--user_conf missing.conf", "cannot read missing.conf"),
        ("--audit_conf missing.config", "cannot read missing.config"),
        ("--dataset-path DATA", "--model-path, or --random-weights"),
        ("--dataset-path nowhere --model-path missing.pt", "cannot read missing.pt"),
        ("--dataset-path nowhere --model-path MODEL", "cannot read nowhere"),
        ("--dataset-path . --model-path MODEL", "no dataset at ."),
        ("--senario Server", "did you mean --scenario?"),
        ("--batch-size=64", "did you mean --max-batchsize?"),
        ("--dataset cora --random-weights", "--dataset-path"),
        ("--dataset-path DATA --model-path MODEL --num-classes 19", "2,983 classes"),
        ("--dataset-path DATA --model-path MODEL --fanouts 5,5", "has 3 layers"),
        ("--dataset-path DATA --random-weights --backend null --dtype int8", "cannot do --dtype"),
        ("--dataset-path DATA --backend null --output /dev/null/x", "cannot write /dev/null/x"),
        ("tune --dataset-path DATA --backend null --output /dev/null/x", "cannot write /dev/null"),
        ("bench --scenario SingleStream --batch-sizes 8", "--batch-sizes does not apply"),
        ("store list --dataset-path DATA", "--dataset-path does not apply"),
        ("prepare --dataset-path DATA --in-memory", "--in-memory does not apply"),
        pytest.param(
            "--device gpu",
            "needs an NVIDIA GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is one"),
        ),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(small, arguments, message, capsys):
    paths = {"DATA": str(small["dataset_path"]), "MODEL": str(small["model_path"])}
    assert main([paths.get(word, word) for word in arguments.split()]) == 2
    output = capsys.readouterr()
    assert output.err.splitlines()[-1].startswith("error: ")
    assert message in output.err.splitlines()[-1]
    assert not output.out
    assert not Path("output").exists()


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("Raises", "ValueError: the accelerator [bold]caught fire"),
        ("RaisesOnAnotherThread", "caught fire"),
        ("IsKilled", "SIGKILL"),
        ("AnswersTooFew", "answered 2 seeds with"),
        ("Overflows", "not finite"),
    ],
)
@pytest.mark.slow
def test_a_failing_backend_gets_exit_code_1_and_leaves_no_result(small, backend, cause):
    arguments = f"--backend=tests.plugins:{backend}", "--max-batchsize=2", "--count=1000"
    command = [*PROGRAM, *flags(small), *arguments]  # a subprocess, so that a hang is a failure
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(Path("output").iterdir())


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
@pytest.mark.slow
def test_a_signal_ends_the_run_and_its_process(small, sent, status, tmp_path):
    arguments = "--backend=tests.plugins:Hangs", "--max-batchsize=2", "--count=1000"
    (scratch := tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen([*PROGRAM, *flags(small), *arguments], env=environment) as program:
        (worker,) = hung_processes(program, 1)
        shared = [Path(m.path) for m in worker.memory_maps() if m.path.startswith("/dev/shm")]
        program.send_signal(sent)
        assert program.wait(timeout=5) == status
    _, alive = psutil.wait_procs([worker], timeout=2)
    assert not alive or worker.status() == psutil.STATUS_ZOMBIE
    assert not list(Path("output").iterdir())
    assert not any(file.exists() for file in shared)
    assert sent == signal.SIGKILL or not list(scratch.iterdir())


def test_an_unforeseen_error_gets_one_line_and_debug_shows_its_traceback(small, capsys):
    data = f"--dataset-path={small['dataset_path']}"
    command = ["train", data, "--output=m.pt", f"--hidden={2**50}"]
    assert main(command) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("failed: RuntimeError")
    assert main([*command, "--debug"]) == 1
    assert "Traceback" in capsys.readouterr().err


def test_a_batch_larger_than_the_dataset_is_warned_of(cli, small):
    run = *flags(small), "--backend=null", "--count=1000"
    assert "repeats some of the 200 samples" in cli(*run, "--max-batchsize=201").stderr
    assert "warning" not in cli(*run).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--help", "--scenario Offline|Server"),
        ("--dataset-path nowhere", "give a checkpoint"),
        ("--dataset-path nowhere --random-weights", "cannot read nowhere"),
        ("check nowhere", "no file or folder"),
    ],
)
def test_help_and_slips_do_not_wait_for_torch(arguments, message):
    command = [sys.executable, "-X", "importtime", *PROGRAM[1:], *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert message in done.stdout + done.stderr
    assert "torch" not in done.stderr
