"""A result that passes is made from a real one, and then spoilt in one way at a time."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from rgat_bench import InputError, check, run
from tests.submission.trees import edit, sound_tree

RESULT = Path("tree/closed/Example/results/box/rgat/Offline")
SUMMARY = "performance/run_1/mlperf_log_summary.txt"
DETAIL = "performance/run_1/mlperf_log_detail.txt"
SYSTEM = "../../../../systems/box.json"


def failures(**options):
    return [f"{found.name}: {found.detail}" for found in check(**options) if found.passed is False]


@pytest.fixture
def tree():
    return sound_tree()


@pytest.mark.parametrize("path", ["tree", "tree/closed", "tree/closed/Example", RESULT])
def test_a_sound_tree_passes_from_any_level(tree, path):
    assert not failures(path=path)
    assert "1,000 samples/s, VALID" in [found.detail for found in check(path=path)]


def test_windows_line_ends_pass_and_a_byte_order_mark_is_named(tree):
    for file in filter(Path.is_file, Path("tree").rglob("*")):
        file.write_text(file.read_text(), newline="\r\n")
    assert not failures(path="tree")
    for file in filter(Path.is_file, Path("tree").rglob("*")):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert {"byte-order mark" in line for line in failures(path="tree")} == {True}


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "finding"),
    [
        (SUMMARY, ": VALID", ": INVALID", "INVALID; run without --quick"),
        (SUMMARY, "1000000000000", "599000000000", "lasted 599.0 s, not 600"),
        (SUMMARY, "query : 1000000", "query : 788378", "issued 788,378 samples"),
        (SUMMARY, "count : 788379", "count : 5000", "loaded 5,000 samples"),
        (SUMMARY, r"\(ms\): 600000", "(ms): 60000", "was set to last 60 s"),
        (SUMMARY, "2085463073848966840", "2085463073848966841", "seeds of no round"),
        (SUMMARY, "WARNING: sample_concat", "", "equally often"),
        (SUMMARY, "issue_same : 0", "issue_same : 1", "is a compliance run"),
        (SUMMARY, "second: 1000", "second: 1050", "differs from mlperf_log_detail.txt"),
        (SUMMARY, "(?s)Test Parameters.*", "", "is incomplete"),
        (DETAIL, '"is_error": false', '"is_error": true', "LoadGen reported"),
        (DETAIL, r"(?s):::MLLOG ..key.: .result_validity.*", "", "is incomplete"),
        ("accuracy/mlperf_log_detail.txt", "788379", "64", "issued 64 samples"),
        ("accuracy/accuracy.txt", "72.879%, good=574565", "72.131%, good=568668", "below"),
        ("accuracy/accuracy.txt", "72.879%, good=574565", "0.730%, good=5755", "below"),
        ("accuracy/accuracy.txt", "good=574565", "good=584565", "is not 584,565 of"),
        ("accuracy/accuracy.txt", "72.879.*", "75.000%, good=48, total=64", "covers 64 samples"),
        ("accuracy/accuracy.txt", "hash=0", "", "has no hash"),
        ("accuracy/mlperf_log_accuracy.json", "]", " " * 11000, "is not truncated"),
        (f"TEST01/{SUMMARY}", "target : 4096", "target : 0", "lacks TEST01's"),
        ("TEST01/verify_performance.txt", "PASS", "FAIL", "does not say TEST PASS"),
        (SYSTEM, '"cooling": "x"', '"cooling": ""', "no value for cooling"),
        (SYSTEM, "closed", "open", "it must be closed"),
        ("measurements.json", "retraining", "training", "no value for retraining"),
        ("README.md", "x", "", "missing or empty"),
    ],
)  # fmt: skip
def test_each_fault_is_named_with_its_file(tree, file, pattern, replacement, finding):
    edit(RESULT / file, pattern, replacement)
    assert any(finding in line and Path(file).name in line for line in failures(path="tree"))


def test_test01s_verdicts_are_worked_out_again(tree):
    tree.use_fallback()
    assert not failures(path="tree")
    edit(RESULT / "TEST01/accuracy/compliance_accuracy.txt", "72.544", "71.800")
    edit(RESULT / "TEST01" / SUMMARY, "second: 1000", "second: 899")
    found = " ".join(failures(path="tree"))
    assert "71.8% against 72.615%" in found
    assert "899 samples/s against 1,000" in found


def test_only_the_closed_division_needs_test01_and_the_target(tree):
    shutil.rmtree(RESULT / "TEST01")
    edit(RESULT / "accuracy/accuracy.txt", "72.879%, good=574565", "0.730%, good=5755")
    assert len(failures(path="tree")) == 2
    edit(RESULT / SYSTEM, "closed", "open")
    Path("tree/closed").rename("tree/open")
    assert not failures(path="tree")


def test_an_older_round_has_its_own_seeds_and_layout(tree):
    assert any("give --round v6.1" in line for line in failures(path="tree", round="v6.0"))
    assert any(
        "compliance/box/rgat/Offline/TEST01" in line for line in failures(path="tree", round="5.1")
    )


def test_a_whole_log_must_have_its_hash(small):
    run(**small, backend="null", accuracy=True, output="run")
    assert not any("hash" in line for line in failures(path="run"))
    assert any("the null backend" in line for line in failures(path="run"))
    log = Path("run/mlperf_log_accuracy.json")
    whole = log.read_bytes()
    log.write_bytes(whole.replace(b"\n", b"\r\n"))
    assert any("line endings were changed" in line for line in failures(path="run"))
    log.write_bytes(fewer := json.dumps(json.loads(whole)[1:]).encode())
    assert any("does not have the hash" in line for line in failures(path="run"))
    edit(Path("run/accuracy.txt"), "hash=.*", f"hash={hashlib.sha256(fewer).hexdigest()}")
    assert any("has 199 samples, not 200" in line for line in failures(path="run"))


@pytest.mark.parametrize(
    ("name", "figures", "passes"),
    [
        ("nvidia_v5.1", ["651,230 samples/s, VALID", "72.879%", "72.544% against 72.615%"], True),
        ("intel_v5.1", ["24,121.9 samples/s, VALID", "72.578%", "23,521.9"], True),
        ("ref_cpu_tiny_v5.0", ["10.1918 samples/s, VALID", "76.000%", "covers 500"], False),
    ],
)
def test_reads_published_results(shared, name, figures, passes):
    path = shared / "data/logs" / name
    details = " ".join(found.detail for found in check(path=path))
    assert all(figure in details for figure in [*figures, f"checked as {name[-4:]}"])
    assert passes == (not failures(path=path))


def test_a_folder_with_no_result_is_bad_input():
    with pytest.raises(InputError, match="neither LoadGen's logs nor a tree"):
        check(path=".")
