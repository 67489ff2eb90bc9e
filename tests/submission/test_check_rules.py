"""Each way to change a sound tree, with the verdict of MLCommons' checkers and of `check`."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from rgat_bench import check
from tests.submission.trees import (
    DETAIL,
    LOG,
    RUN,
    SCORE,
    SUMMARY,
    add_error,
    edit,
    put,
    set_logged,
)
from tests.submission.trees import sound_tree as sound

ROUNDS = ("v5.0", "v5.1", "v6.0", "v6.1")
WHOLE = json.dumps([{"qsl_idx": index, "data": "01"} for index in range(4100)])
WHOLE_FILES = {LOG: WHOLE, SCORE: f"hash={hashlib.sha256(WHOLE.encode()).hexdigest()}\n"}
NETWORK = [
    *(f"network_{name}" for name in ("type", "media", "rate", "protocol", "topology")),
    *(f"{name}_loadgen" for name in ("nic", "number_nic", "net_software_stack")),
    *(f"{name}_sut" for name in ("nic", "number_nic", "net_software_stack")),
    "number_connections",
]


def mapped_with_source(tree):
    renamed("narrow", narrow="rgat")(tree)
    (tree.source / "rgat").rename(tree.source / "narrow")


def renamed(name, **mapping):
    def change(tree):
        tree.rename("rgat", name)
        if mapping:
            put(tree.submitter, {"model_mapping.json": json.dumps(mapping)})

    return change


def logged(line, key, value):
    return lambda tree: set_logged(tree.result / RUN, line, key, value)


def scored(text):
    return lambda tree: put(tree.result / "accuracy", {SCORE: text})


def described(**fields):
    return lambda tree: tree.describe(**fields)


def with_bom(file):
    file.write_text(file.read_text(), encoding="utf-8-sig")


def unequal(tree):
    edit(tree.result / RUN / SUMMARY, "WARNING: sample_concat", "")
    set_logged(tree.result / RUN, None, "effective_sample_concatenate_permutation", False)


def as_server(tree):
    set_logged(tree.result / RUN, "Scenario", "effective_scenario", "Server")
    edit(tree.result / RUN / SUMMARY, "Samples per second", "Completed samples per second")
    edit(
        tree.result / RUN / DETAIL, "result_samples_per_second", "result_completed_samples_per_sec"
    )
    tree.rename("Offline", "Server")


def on_a_network(tree):
    tree.describe(is_network="true", **dict.fromkeys(NETWORK, "x"))
    for folder in (tree.result / RUN, tree.test01 / RUN):
        set_logged(folder, None, "sut_name", "Our Network SUT")


def fallback_with(name, text):
    return lambda tree: (tree.use_fallback(), put(tree.test01 / "accuracy", {name: text}))


def no_calibration(tree):
    (tree.submitter / "documentation/calibration.md").unlink()


# A verdict for each of ROUNDS. F: both fail it. O: only our own check does. N: we only note it.
# P: it passes with nothing said. E: we note it, and MLCommons excuses it on request.
CASES = {
    "sound": ("closed", "PPPP", lambda t: None),
    "sound and open": ("open", "PPPP", lambda t: None),
    "a fallback": ("closed", "PPPP", lambda t: t.use_fallback()),
    "a whole TEST01 log": ("closed", "NNNN", lambda t: put(t.test01 / "accuracy", WHOLE_FILES)),
    "a whole accuracy log": ("closed", "FFFF", lambda t: put(t.result / "accuracy", {LOG: WHOLE})),
    "a long open log": ("open", "NNFF", lambda t: put(t.result / "accuracy", {LOG: "..." * 4000})),
    "no TEST01 hash": ("closed", "NNNN", lambda t: put(t.test01 / "accuracy", {SCORE: "\n"})),
    "no TEST01 answers": ("closed", "FFNN", lambda t: shutil.rmtree(t.test01 / "accuracy")),
    "no TEST01": ("closed", "FFFF", lambda t: shutil.rmtree(t.test01)),
    "a stray in TEST01": ("closed", "FFFF", lambda t: put(t.test01 / RUN, {"out.txt": "x"})),
    "a stray in the fallback": ("closed", "FFFF", fallback_with("out.txt", "x")),
    "a bare fallback": ("closed", "PPPP", fallback_with(f"baseline_{SCORE}", "accuracy=72.6%")),
    "a far fallback": ("closed", "FFFF", fallback_with(f"baseline_{SCORE}", "accuracy=74.0%")),
    "a stray in the run": ("closed", "FFNN", lambda t: put(t.result / RUN, {"out.txt": "x"})),
    "a trace": ("closed", "PPPP", lambda t: put(t.result / RUN, {"mlperf_log_trace.json": "x"})),
    "a mapped name": ("open", "FFNN", renamed("narrow", narrow="rgat")),
    "a mapped name with its source": ("open", "NNNN", mapped_with_source),
    "a mapped name, closed": ("closed", "FFFF", renamed("narrow", narrow="rgat")),
    "an unmapped name": ("open", "FFFF", renamed("rgat-narrow")),
    "a capital type": ("closed", "FFFF", described(system_type="Datacenter")),
    "a capital status": ("closed", "PPPP", described(status="Available", submitter="EXAMPLE")),
    "a capital division": ("closed", "FFNN", described(division="Closed")),
    "an edge system": ("closed", "FFFF", described(system_type="edge")),
    "an open edge system": ("open", "FFNN", described(system_type="edge")),
    "no accelerators": ("closed", "FFFF", described(accelerators_per_node=0)),
    "a count in words": ("closed", "PPFF", described(accelerators_per_node="N/A")),
    "a field twice": ("closed", "NNNN", lambda t: edit(t.system, "^{", '{"cooling": "y", ')),
    "closed on a network": ("closed", "FFFF", on_a_network),
    "the network division": ("network", "PPPP", on_a_network),
    "not on a network": ("network", "FFFF", lambda t: None),
    "no ECC": ("closed", "OOOO", described(host_memory_ecc="no")),
    "no ECC in the GPU": ("closed", "OOOO", described(accelerator_memory_ecc="no")),
    "unknown ECC": ("closed", "NNNN", described(host_memory_ecc="Not detected")),
    "open with no ECC": ("open", "PPPP", described(host_memory_ecc="no")),
    "a BOM in the system": ("closed", "FFFF", lambda t: with_bom(t.system)),
    "a BOM in the score": ("closed", "FFFF", lambda t: with_bom(t.result / "accuracy" / SCORE)),
    "no calibration": ("closed", "NFNN", no_calibration),
    "open with no calibration": ("open", "PPPP", no_calibration),
    "no bandwidth": (
        "closed", "NNNN", lambda t: (t.submitter / "documentation/bandwidth.md").unlink()
    ),
    "no licence": ("closed", "NNNN", lambda t: (t.source / "rgat/LICENSE").unlink()),
    "no source": ("closed", "FFFF", lambda t: shutil.rmtree(t.source)),
    "a hidden file": ("closed", "FFNN", lambda t: put(t.source, {".hidden": "x"})),
    "a cache": ("closed", "FFNN", lambda t: put(t.source, {"__pycache__/a.pyc": "x"})),
    "a space": ("open", "FFNN", lambda t: put(t.source, {"a b": "x"})),
    "an empty folder": ("open", "FFNN", lambda t: (t.source / "empty").mkdir()),
    "an idle system": ("open", "PFPP", lambda t: put(t.system.parent, {"idle.json": "{}"})),
    "INVALID": ("closed", "FFOO", logged("Result is", "result_validity", "INVALID")),
    "too short": ("closed", "OOOO", logged("Max latency (ns)", "result_max_latency_ns", 10**9)),
    "other seeds, in detail": ("closed", "FFFF", logged(None, "effective_qsl_rng_seed", 1)),
    "other accuracy seeds": (
        "closed", "NNNN",
        lambda t: set_logged(t.result / "accuracy", None, "effective_qsl_rng_seed", 1),
    ),
    "few samples": ("open", "FFNN", logged("samples_per_query", "effective_samples_per_query", 9)),
    "unequal issue": ("closed", "FFOO", unequal),
    "open and unequal": ("open", "NFNN", unequal),
    "Server": ("closed", "FFFF", as_server),
    "an open Server": ("open", "NNNN", as_server),
    "an error": ("closed", "FFOO", lambda t: add_error(t.result / RUN, "Oh.")),
    "an error cut out": ("closed", "FFOO", logged(None, "num_errors", 1)),
    "an accuracy error": ("closed", "FFFF", lambda t: add_error(t.result / "accuracy", "Oh.")),
    "an uncommitted LoadGen": (
        "closed", "EEEE",
        lambda t: add_error(t.result / "accuracy", "Loadgen built with uncommitted changes!"),
    ),
    "low accuracy": ("closed", "OOOO", scored("accuracy=0.730%, good=5755, total=788379\nhash=0")),
    "a bare score": ("closed", "NNNN", scored('{"accuracy": 0.7288}\nhash=0')),
    "a score after a prefix": (
        "closed", "FFFF", scored("INFO accuracy=72.879%, good=574565, total=788379\nhash=0")
    ),
    "no hash": ("closed", "FFFF", scored("accuracy=72.879%, good=574565, total=788379")),
    "open with no hash": ("open", "NNNN", scored("accuracy=72.879%, good=574565, total=788379")),
    "no accuracy summary": ("closed", "FFNN", lambda t: (t.result / "accuracy" / SUMMARY).unlink()),
}  # fmt: skip


def verdict(version, before):
    new = [found for found in check(path="tree", round=version) if found not in before]
    if failed := [found.detail for found in new if found.passed is False]:
        return "O" if all(detail.endswith("[our check]") for detail in failed) else "F"
    # Each finding about a renamed folder is new, so these must be told apart by what they say.
    said = {found.detail for found in before}
    return "N" if any(found.passed is None and found.detail not in said for found in new) else "P"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_check_gives_each_rounds_verdict(name):
    division, expected, change = CASES[name]
    found = ""
    for version in ROUNDS:
        tree = sound(division, version)
        before = [each for each in check(path="tree", round=version) if each.passed is not False]
        change(tree)
        found += verdict(version, before)
        shutil.rmtree("tree")
    assert found == expected.replace("E", "N")


@pytest.mark.parametrize("version", ["v6.0", "v6.1"])
@pytest.mark.parametrize("name", CASES)
def test_mlcommons_checker_gives_those_verdicts(mlcommons, name, version):
    division, verdicts, change = CASES[name]
    change(sound(division, version))
    expected, here = verdicts[ROUNDS.index(version)], Path.cwd()
    options = [f"--version={version}", f"--input={here / 'tree'}", f"--csv={here / 'csv'}"]
    options += ["--submission-exceptions"] * (expected == "E")
    done = mlcommons("tools/submission", "-m", "submission_checker.main", *options)
    assert (done.returncode != 0) == (expected == "F"), done.stderr


def test_a_mapped_result_is_checked_beside_a_sound_one():
    tree = sound("open")
    shutil.copytree(tree.result.parent, mapped := tree.result.parents[1] / "narrow")
    put(tree.submitter, {"model_mapping.json": '{"narrow": "rgat"}'})
    (mapped / "Offline/accuracy" / SCORE).unlink()
    assert any(found.passed is False and "narrow" in found.name for found in check(path="tree"))


@pytest.mark.parametrize("version", ROUNDS)
def test_one_result_is_checked_with_the_tree_around_it(version):
    tree = sound(version=version)
    assert all(found.passed is not False for found in check(path=tree.result))
    tree.describe(status="soon")
    assert any(found.passed is False for found in check(path=tree.result))


@pytest.mark.parametrize(
    ("memory", "passed"), [("8x 64 GB ECC RDIMM", True), ("non-ECC DDR5", False), ("DDR5", None)]
)
def test_another_harness_may_only_mention_ecc(memory, passed):
    tree = sound()
    edit(tree.system, ', "host_memory_ecc": "yes"', "")
    tree.describe(host_memory_configuration=memory)
    assert [found.passed for found in check(path="tree") if "ECC" in found.detail] == [passed]


def test_a_tree_like_those_that_were_published_for_v6_0_passes():
    tree = sound(version="v6.0")
    calibration = tree.submitter / "documentation/calibration.md"
    calibration.rename(calibration.with_stem("calibration_cpu"))
    put(tree.submitter, {"configs/.DS_Store": "x"})
    assert all(found.passed is not False for found in check(path="tree", round="v6.0"))
