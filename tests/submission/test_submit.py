import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest

from rgat_bench import InputError, RunError, check, report, submit
from rgat_bench.cli.main import main
from rgat_bench.harness.conf import read_conf
from rgat_bench.submission.measurements import rules_conf
from rgat_bench.submission.system import FIELDS
from tests.support import ROOT, flags, save_as_tuned

RESULT = "open/Example/results/box/rgat/Offline"
OPEN = {"division": "open", "submitter": "Example", "system": "box", "output": "out"}
ANY_ANSWERS = {"tolerance": 9}


@pytest.fixture(scope="module")
def rehearsal(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    (folder / "mine.json").write_bytes(
        '\ufeff{"cooling": "Löwe & <air>",\r\n"hw_notes": ""}'.encode()
    )
    options = (
        small | OPEN | {"system_json": "mine.json", "dtype": "bf16", "count": 400, "device": "cpu"}
    )
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.chdir(folder)
        assert main(["submit", "--quick", *flags(options)]) == 0, printed.getvalue()
    assert "REHEARSAL" in printed.getvalue()
    return folder / "out"


def test_a_report_of_the_tree_shows_its_backend_and_stages(rehearsal):
    markdown = report(rehearsal).with_suffix(".md").read_text()
    assert "| Backend | fused on cpu, bf16 |" in markdown
    assert "| aggregate |" in markdown
    alone = report(shutil.copytree(rehearsal / "open", "alone/open")).with_suffix(".md").read_text()
    assert "(fused)" in alone


def test_the_tree_has_mlperfs_files_and_no_others(rehearsal):
    result = rehearsal / RESULT
    logs = ["mlperf_log_detail.txt", "mlperf_log_summary.txt"]
    answers = ["accuracy.txt", "mlperf_log_accuracy.json"]
    files = {str(file.relative_to(result)) for file in result.rglob("*") if file.is_file()}
    assert {file for file in files if not file.endswith("e_accuracy.txt")} == {
        *("README.md", "measurements.json", "mlperf.conf", "user.conf"),
        *(f"{above}performance/run_1/{log}" for above in ("", "TEST01/") for log in logs),
        *(f"accuracy/{name}" for name in logs + answers),
        *(f"TEST01/accuracy/{name}" for name in answers),
        *("TEST01/verify_accuracy.txt", "TEST01/verify_performance.txt"),
    }
    source = rehearsal / "open/Example/src/rgat/rgat-bench"
    packaged = {
        file.relative_to(ROOT) for file in (ROOT / "rgat_bench").rglob("*") if file.is_file()
    }
    bundled = {file.relative_to(source) for file in source.rglob("*") if file.is_file()}
    assert {file for file in packaged if "__pycache__" not in file.parts} <= bundled
    # An editable installation would supply whatever the bundle lacks, so each module's file counts.
    script = (
        "import sys, rgat_bench.cli.main, rgat_bench.runtime.measure;"
        "ours = [m for name, m in sys.modules.items() if name.startswith('rgat_bench')];"
        "print(*(module.__file__ for module in ours), sep='\\n')"
    )
    files = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=source, text=True)
    assert all(Path(file).is_relative_to(source) for file in files.splitlines())


def test_the_log_is_truncated_and_hashed_and_the_whole_one_kept(rehearsal):
    whole = (rehearsal / "runs/box/accuracy/mlperf_log_accuracy.json").read_bytes()
    assert len(json.loads(whole)) == 200
    kept = rehearsal / RESULT / "accuracy"
    assert (kept / "mlperf_log_accuracy.json").read_bytes() == (
        whole[:4096] + b"\n\n...\n\n" + whole[-4096:]
    )
    assert f"\nhash={hashlib.sha256(whole).hexdigest()}" in (kept / "accuracy.txt").read_text()


def test_the_descriptions_tell_the_truth(rehearsal):
    system = json.loads((rehearsal / "open/Example/systems/box.json").read_text())
    assert system.keys() == {*FIELDS, "host_memory_ecc"}
    assert len(FIELDS) == 35
    assert (system["cooling"], system["accelerators_per_node"]) == ("Löwe & <air>", "0")
    assert system["host_processor_model_name"] in Path("/proc/cpuinfo").read_text()
    stated = json.loads((rehearsal / RESULT / "measurements.json").read_text())
    assert (stated["weight_data_types"], stated["input_data_types"]) == ("bf16", "fp32")
    assert stated["retraining"] == "yes"
    assert "folded" in stated["weight_transformations"]
    assert "the graph is generated" in (rehearsal / RESULT / "README.md").read_text()


def test_the_trees_rules_are_the_projects():
    stated = read_conf(ROOT / "mlperf.conf", "rgat")
    for (*_, key), value in rules_conf().values.items():
        seed_line = f"{key} = {value}" in (ROOT / "mlperf.conf").read_text()
        assert seed_line if "seed" in key else stated.get("rgat", "Offline", key) == value


def test_a_report_does_not_take_an_open_tree_for_igbh_full(rehearsal):
    tree = Path(shutil.copytree(rehearsal / "open", "open"))
    (score,) = tree.glob("*/results/*/*/*/accuracy/accuracy.txt")
    score.write_text("accuracy=100.000%, good=788379, total=788379")
    assert "| Dataset | 788,379 samples |" in report(paths=tree).with_suffix(".md").read_text()


def test_check_does_not_excuse_a_rehearsal(rehearsal):
    failures = " ".join(found.detail for found in check(path=rehearsal) if found.passed is False)
    assert all(fault in failures for fault in ("INVALID", "s, not 600", "200 samples, not 788,379"))


@pytest.mark.slow
def test_resumes_at_the_first_unfinished_step_and_redoes_what_changed(small):
    def made_at():
        files = Path("out/runs/box").glob("[!p]*/**/results.json")
        files = [*files, *Path("out/runs/box").glob("performance/run_1/results.json")]
        return {f.parts[3]: f.stat().st_mtime_ns for f in files if "previous" not in f.parts}

    def redone(**changes):
        before = made_at()
        submit(**options | changes)
        return {step for step, time in made_at().items() if before.get(step) != time}

    options = small | OPEN | {"backend": "tests.plugins:StopsOnRequest", "count": 50, "quick": True}
    options |= ANY_ANSWERS
    Path("stop").touch()
    with pytest.raises(RunError, match="stopped"):
        submit(**options)
    assert not Path("out/open").exists()
    Path("stop").unlink()
    assert redone() == {"TEST01"}

    Path("out", RESULT, "README.md").write_text("my own words")
    assert redone() == set()
    assert [f.read_text() for f in Path("out/runs").rglob("README.md")] == ["my own words"]
    os.truncate("out/runs/box/accuracy/mlperf_log_accuracy.json", 5000)
    assert redone() == {"accuracy"}
    moved = shutil.copytree(small["dataset_path"], "moved")
    assert redone(dataset_path=moved, model_path=moved) == set()
    rows = np.load(next(Path(moved).rglob("paper/node_feat.npy")), mmap_mode="r+")
    rows[1] += 1  # between the rows that the digest reads
    rows.flush()
    assert "accuracy" in redone(dataset_path=moved, model_path=moved)
    redone()
    assert redone(count=60) == {"target", "performance", "TEST01"}
    assert redone(count=60, seed=1) == {"target", "performance", "accuracy", "TEST01"}


@pytest.mark.slow
def test_the_tree_has_a_plugins_option_that_was_switched_off_and_asks_for_its_code(small):
    mine = {"backend": "tests.plugins:Switched", "is_on": False, "is_off": False}
    checks = submit(**small, **OPEN, **mine, count=50, quick=True).checks
    command = Path("out", RESULT, "README.md").read_text()
    assert " --no-is-on" in command
    assert "is-off" not in command
    assert "lacks the code of tests.plugins:Switched" in checks[-1].detail


def test_a_tuned_dataset_is_no_rehearsal_and_a_short_run_is_warned_of(small, caplog):
    save_as_tuned(small | {"backend": "tests.plugins:Sleepy"})
    Path("user.conf").write_text("*.*.target_qps = 1")
    assert not submit(**OPEN, **ANY_ANSWERS, tuned=".", time=5).is_rehearsal
    assert "every division needs 788,379 samples, and 600 s." in caplog.text
    assert not Path("out/runs/box/target").exists()


@pytest.mark.slow
def test_answers_that_go_wrong_late_in_test01_are_reported(small):
    cheat = {"backend": "tests.plugins:CutsCornersUnderLoad", "max_batchsize": 20, "count": 3000}
    found = {check.name: check for check in submit(**small, **OPEN, **cheat, quick=True).checks}
    assert "logged answers differ" in found["TEST01 accuracy"].detail
    assert found["TEST01 accuracy"].passed is None  # a note, since the division is open
    assert found["TEST01 accuracy"].detail.endswith("does not depend on its batch")  # the remedy


def test_a_tuned_null_backend_is_refused(small):
    save_as_tuned(small | {"backend": "null"})
    with pytest.raises(InputError, match="computes nothing"):
        submit(**OPEN, tuned=".", quick=True)


def test_the_closed_division_names_every_obstacle_before_any_run(small):
    data = {"dataset_path": small["dataset_path"], "random_weights": True}
    with pytest.raises(InputError) as refusal:
        submit(**data, submitter="Example", fanouts="15,10,4", quick=True)
    assert all(word in str(refusal.value) for word in ("generated", "random", "fan-outs", "600 s"))
    assert not Path("output").exists()


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({}, "{}", "the demo is not IGBH"),
        ({"scenario": "Server"}, "{}", "only `scenario` Offline"),
        ({"backend": "null", "division": "open"}, "{}", "computes nothing"),
        ({"submitter": "../up"}, "{}", "cannot name a folder"),
        ({}, '{"cooling": "Air",}', "line 1 column"),
        ({}, '{"cooling": "Air", "cooling": "Water"}', "two values"),
        ({}, '{"submitter": "Other"}', "it must be Example"),
        ({}, '{"status": "soon"}', "available or preview or rdi"),
        ({}, '{"system_type": "Datacenter"}', "it must be datacenter"),
        ({}, '{"host_memory_ecc": true}', "it must be yes or no"),
        ({}, "[]", "one JSON object"),
    ],
)
def test_bad_input_is_refused_first(options, fields, message):
    Path("system.json").write_text(fields)
    with pytest.raises(InputError, match=message):
        submit(**{"submitter": "Example", "system_json": "system.json"} | options)
    assert not Path("output").exists()


def scorers_command(page):
    """Flags that follow it replace its own."""
    text = page.read_text().replace("\\\n", "")
    return re.search(r"python (tools/accuracy_igbh.py .*)", text)[1].split()


def test_the_tree_and_the_docs_tell_mlcommons_scorer_the_responses_type(rehearsal):
    for page in rehearsal / RESULT / "README.md", ROOT / "docs/running.md":
        assert "--dtype int64" in " ".join(scorers_command(page))


@pytest.mark.slow
def test_the_demo_can_be_rehearsed_and_gets_test01s_fallback():
    submission = submit(**OPEN, quick=True, draws="fresh", count=2000, device="cpu")
    assert submission.is_rehearsal
    assert Path("out", RESULT, "TEST01/accuracy/baseline_accuracy.txt").exists()


@pytest.mark.slow
def test_mlcommons_checker_and_scorer_accept_the_golden_rehearsal(mlcommons, golden, tmp_path):
    submission = submit(**golden.options, **OPEN, quick=True)
    checker = "-m", "submission_checker.main", "--version=v6.1", "--skip-dataset-size-check"
    done = mlcommons(
        "tools/submission", *checker, "--input", tmp_path / "out", "--csv", tmp_path / "csv"
    )
    assert done.returncode == 0, done.stderr
    assert "Results=1, NoResults=0" in done.stderr

    log = submission.runs.resolve() / "accuracy/mlperf_log_accuracy.json"
    scorer = scorers_command(Path("out", RESULT, "README.md"))
    inputs = "--mlperf-accuracy-file", log, "--dataset-path", golden.options["dataset_path"]
    done = mlcommons("graph/R-GAT", *scorer, *inputs, "--output-file", tmp_path / "theirs.txt")
    assert done.returncode == 0, done.stderr
    ours = log.with_name("accuracy.txt").read_text().splitlines()[0]  # theirs has no hash
    assert Path("theirs.txt").read_text() == ours
