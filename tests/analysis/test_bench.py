import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from rgat_bench import InputError, bench, run, tune
from rgat_bench.cli.main import main
from rgat_bench.cli.tables import _table, bench_table
from tests.support import flags, save_as_tuned

MAIN = Path(__file__).parents[2] / "main.py"


@pytest.mark.slow
def test_sets_backends_against_an_outside_command(small, caplog):
    Path("user.conf").write_text("this file is not for bench")
    program = [sys.executable, MAIN, "--backend", "tests.plugins:Sleepy", "--dataset-path"]
    command = shlex.join(map(str, [*program, small["dataset_path"], "--random-weights"]))
    command += " --max-batchsize {batch} --user_conf {user_conf} --output {output}/nested"
    settings = {"dtypes": "fp32,int8", "batch_sizes": [4], "repeats": 2, "time": 0.1}
    result = bench(**small, **settings, backends="null", command=command, device="cpu")

    own, outside = result.rows
    assert "Leaving out null in int8" in caplog.text
    assert [len(row.samples_per_second) for row in result.rows] == [2, 2]
    assert outside.median <= 400  # four samples each 10 ms
    ratios = np.divide(own.samples_per_second, outside.samples_per_second)
    assert own.speedup == pytest.approx(ratios.mean())
    assert f"{own.speedup:.1f}x" in bench_table(result)
    assert f"At batch 4, a sample needs {result.ceilings.work[4].rows:,.0f}" in bench_table(result)
    assert (
        json.loads(Path("output/bench/bench.json").read_text())["rows"][1]["median"]
        == outside.median
    )


@pytest.mark.slow
def test_a_failing_outside_command_shows_its_last_words(small, capsys):
    command = shlex.join([sys.executable, "-c", "exit('no such dataset')"])
    options = {"backends": "null", "batch_sizes": 4, "command": command, "device": "cpu"}
    assert main(["bench", *flags(small | options)]) == 1
    assert "no such dataset" in capsys.readouterr().err


@pytest.mark.slow
def test_tune_finds_the_best_batch_and_later_runs_use_it(small, capsys):
    options = {"backend": "tests.plugins:Sleepy", "budget": 40, "threads": 1, "output": "tuned"}
    assert main(["tune", *flags(small | options)]) == 0
    assert "--max-batchsize 200" in capsys.readouterr().out  # a batch of any size takes 10 ms
    rate = json.loads(Path("tuned/tuned.json").read_text())["samples_per_second"]

    later = run(tuned="tuned", time=0.2)
    assert (later.runtime, later.args["max_batchsize"]) == ("tests.plugins:Sleepy", 200)
    assert later.loadgen["target_qps"] == pytest.approx(1.05 * rate, rel=1e-3)
    changed = run(tuned="tuned", time=0.2, max_batchsize=10, random_weights=True)
    assert changed.loadgen["target_qps"] <= 1500  # 1,000 samples/s and the margin
    assert changed.args["model_path"] is None


def test_a_users_own_conf_comes_before_the_tuned_one(small, caplog):
    save_as_tuned(small | {"backend": "null"})
    Path("user.conf").write_text("*.*.target_qps = 77\n*.*.target_qsp = 1")
    assert run(tuned=".", time=0.2).loadgen["target_qps"] == 77
    assert caplog.text.count("target_qsp = 1") == 1
    Path("user.conf").rename("named.conf")
    Path("user.conf").write_text("not a setting")
    assert run(tuned=".", time=0.2, user_conf="named.conf").loadgen["target_qps"] == 77


def test_tune_saves_nothing_that_passes_the_memory_limit(small):
    with pytest.raises(InputError, match="no setting that was tried fits"):
        tune(**small, backend="null", memory_limit=0.001, budget=1)
    assert not list(Path("output/tuned").iterdir())


@pytest.mark.parametrize("terminal", ["xterm-256color", "dumb"])
def test_a_table_is_plain_unwrapped_text(terminal, monkeypatch):
    for name, value in {"TERM": terminal, "FORCE_COLOR": "1", "COLUMNS": "20"}.items():
        monkeypatch.setenv(name, value)
    note = "[bold]:smile:[/]" + " word" * 100
    rows = [{"batch": "1,024,000", "empty": "", "": note}, {"batch": "8", "empty": "", "": ""}]
    assert _table(rows).splitlines() == ["    batch", f"1,024,000  {note}", "        8"]
