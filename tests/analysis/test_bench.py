import json
import shlex
import sys
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from rgat_bench import InputError, bench, report, run, tune
from rgat_bench.analysis.trials import Trial
from rgat_bench.cli.main import main
from rgat_bench.cli.text import _table, bench_table
from rgat_bench.harness import load_sweep
from rgat_bench.harness.conf import Conf
from rgat_bench.records.results import as_ratio
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.tuned import with_tuned
from rgat_bench.submission.inputs import checked_inputs
from tests.plugins import GivesZeros
from tests.support import flags, rules_of, save_as_tuned

pytestmark = pytest.mark.slow

MAIN = Path(__file__).parents[2] / "main.py"


@pytest.mark.slow
def test_sets_backends_against_an_outside_command(small, caplog):
    Path("user.conf").write_text("this file is not for bench")
    program = [sys.executable, MAIN, "--backend", "tests.plugins:Sleepy", "--dataset-path"]
    command = shlex.join(map(str, [*program, small["dataset_path"]]))
    command += f" --model-path {small['model_path']}"
    command += " --max-batchsize {batch} --user_conf {user_conf} --output {output}/nested"
    settings = {"dtypes": "fp32,int8", "batch_sizes": [4], "repeats": 2, "time": 0.1}
    result = bench(**small, **settings, backends="null", command=command, device="cpu")

    own, outside = result.rows
    assert "Leaving out null in int8" in caplog.text
    assert [len(row.samples_per_second) for row in result.rows] == [2, 2]
    assert own.speedup == pytest.approx(own.median / outside.median)
    assert as_ratio(own.speedup) in bench_table(result)
    assert f": {as_ratio(own.speedup)} the speed of command" in report("output/bench").read_text()
    assert f"At batch 4, a sample needs {result.ceilings.work[4].rows:,.0f}" in bench_table(result)
    assert (
        json.loads(Path("output/bench/bench.json").read_text())["rows"][1]["median"]
        == outside.median
    )


def test_a_failing_outside_command_shows_its_last_words(small, capsys):
    command = shlex.join([sys.executable, "-c", "exit('no such dataset')"])
    options = {"backends": "null", "batch_sizes": 4, "command": command, "device": "cpu"}
    assert main(["bench", *flags(small | options)]) == 1
    assert "no such dataset" in capsys.readouterr().err


def test_tune_finds_the_best_batch_and_later_runs_use_it(small, capsys):
    options = {"backend": "tests.plugins:Sleepy", "budget": 40, "threads": 1, "output": "tuned"}
    assert main(["tune", *flags(small | options)]) == 0
    assert "--max-batchsize 200" in capsys.readouterr().out  # a batch of any size takes 10 ms
    rate = json.loads(Path("tuned/tuned.json").read_text())["samples_per_second"]

    later = run(tuned="tuned", time=0.2)
    assert (later.runtime, later.args["max_batchsize"]) == ("tests.plugins:Sleepy", 200)
    assert later.loadgen["target_qps"] >= 1.049 * rate
    changed = run(tuned="tuned", time=0.2, max_batchsize=10, random_weights=True)
    assert changed.args["tuned"] is None  # so its target is its own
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
def test_a_table_is_plain_text_within_100_columns(terminal, monkeypatch):
    for name, value in {"TERM": terminal, "FORCE_COLOR": "1", "COLUMNS": "20"}.items():
        monkeypatch.setenv(name, value)
    note = "[bold]:smile:[/]" + " word" * 100
    rows = [{"batch": "1,024,000", "empty": "", "": note}, {"batch": "8", "empty": "", "": ""}]
    header, *wrapped, last = _table(rows).splitlines()
    assert (header, last) == ("    batch", "        8")
    assert " ".join(wrapped).split() == ["1,024,000", *note.split()]
    assert 95 < max(map(len, wrapped)) <= 100


@pytest.mark.slow
def test_sweeps_threads_and_feature_formats_and_shows_agreement(small, capsys):
    options = {"backends": "fused", "threads": "1,2", "feature_dtype": "fp32,int8", "repeats": 1}
    assert main(["bench", *flags(small | options | {"batch_sizes": 50, "time": 0.05})]) == 0
    rows = json.loads(Path("output/bench/bench.json").read_text())["rows"]
    swept = [(row["feature_dtype"], row["threads"], row["verified"]) for row in rows]
    assert swept == [("fp32", 1, True), ("fp32", 2, True), ("int8", 1, True), ("int8", 2, True)]
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 100


def test_a_backend_with_wrong_answers_is_marked_and_not_ranked(small):
    result = bench(**small, backends=[GivesZeros, "fused"], batch_sizes=50, repeats=2, time=0.05)
    wrong, right = result.rows
    assert wrong.agreement < 0.6 < right.agreement == 1
    assert "WRONG" in bench_table(result)
    page = report("output/bench").with_suffix(".md").read_text()
    assert "- fused fp32, batch 50: " in page
    assert wrong.speedup is None


@pytest.mark.slow
def test_a_load_curve_comes_from_one_start_of_the_backend(small, caplog):
    """Four samples each 10 ms make 400 samples/s."""
    caplog.set_level("INFO", "rgat_bench")
    options = {"backends": "tests.plugins:Sleepy", "batch_sizes": 4, "scenario": "Server"}
    result = bench(**small, **options, max_latency=0.1, time=1.5)
    (curve,) = result.curves
    assert all(p.holds == (p.p99 <= 0.1 and p.rate < curve.capacity) for p in curve.points)
    assert caplog.text.count("Preparing the tests.plugins:Sleepy backend") == 1
    assert max(map(len, bench_table(result).splitlines())) <= 100
    assert "bound, 100 ms" in report("output/bench").read_text()

    (given,) = bench(**small, **options, max_latency=0.1, time=1, qps="800,100").curves
    assert [point.rate for point in given.points] == [100, 800]
    assert not given.points[1].holds
    assert bench(**small, **options, max_latency=0.005, time=0.3).curves[0].highest_rate is None


def test_the_search_for_the_highest_rate_narrows_down_on_a_modelled_queue(monkeypatch):
    class Detail(dict):
        def __init__(self, test, task):
            tail = 0.01 / max(1e-9, 1 - test.server_target_qps / 400)  # 0.1 s at 360 samples/s
            self["result_query_count"], self.latencies = 1, {"min": 0.01, "50": 0.01, "99": tail}

    monkeypatch.setattr(load_sweep, "offline_rate", lambda *_: 400)
    rules = rules_of({"scenario": "Server"}, Conf(), Conf(), 200)
    runner = SimpleNamespace(trial=Detail, client_limit=None)
    points = load_sweep.LoadSweep(runner, rules, 0.1, 1).points(None)
    assert (
        350
        < max(p.rate for p in points if p.holds)
        <= 360
        < min(p.rate for p in points if not p.holds)
        < 370
    )


def test_bench_gives_a_backends_own_option_to_those_that_declare_it(small):
    options = {
        "backends": "tests.plugins:Declared,null",
        "batch_sizes": 50,
        "repeats": 1,
        "time": 0.01,
    }
    with pytest.raises(InputError, match="no option `anser`"):
        bench(**small, **options, anser=3)
    assert main(["bench", *flags(small | options), "--answer", "3"]) == 0
    saved = json.loads(Path("output/bench/bench.json").read_text())
    assert (saved["args"]["answer"], len(saved["rows"])) == ("3", 2)


def test_tune_does_not_take_a_lucky_run_for_a_gain(monkeypatch, small):
    """Every setting is equally fast, but the first run of each new batch size seems 15% faster."""
    real, seen, rng = run(**small, backend="null", count=64, max_batchsize=64), {200}, Random(0)

    def noisy(**options):
        luck = 1 if options["max_batchsize"] in seen else 1.15
        seen.add(options["max_batchsize"])
        rate = {"samples_per_second": 1000 * luck * rng.lognormvariate(0, 0.03)}
        performance = real.performance.model_copy(update=rate)
        return Trial(performance, real.model_copy(update={"performance": performance}))

    monkeypatch.setattr("rgat_bench.analysis.trials.own_trial", noisy)
    result = tune(**small, backend="null", threads=1)
    assert result.options["max_batchsize"] == 200
    assert any((trial.verdict or "").startswith("undecided") for trial in result.trials)


def test_tune_without_time_to_search_saves_the_defaults(small):
    defaults = run(**small, backend="null", count=64).args
    saved = tune(**small, backend="null", budget=0.01).options
    assert [saved[name] for name in ("max_batchsize", "threads")] == [200, defaults["threads"]]


def test_a_tuned_run_is_valid_after_the_machine_got_faster(small):
    save_as_tuned(small | {"backend": "tests.plugins:Sleepy"})
    Path("tuned").mkdir()
    Path("tuned.json").rename("tuned/tuned.json")
    Path("tuned/user.conf").write_text("rgat.Offline.target_qps = 500")  # it answers 20,000
    assert run(tuned="tuned", time=0.3).valid
    steps_conf = checked_inputs(with_tuned(RunSettings.of({"tuned": "tuned"}))).user_conf
    assert not steps_conf.values
