"""Writes a sound submission tree for any round, from the logs of a real run."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from rgat_bench.submission.measurements import MEASUREMENT_FIELDS
from rgat_bench.submission.rounds import SEED_NAMES, round_named
from rgat_bench.submission.system import FIELDS
from tests.support import ROOT

SUMMARY, DETAIL = "mlperf_log_summary.txt", "mlperf_log_detail.txt"
LOG, SCORE = "mlperf_log_accuracy.json", "accuracy.txt"
RUN = "performance/run_1"


def edit(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text())
    assert count
    file.write_text(text)


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def set_logged(folder, line, key, value):
    """Changes a summary's `line` and the detail log's `key`, where each is given."""
    if line:
        edit(folder / SUMMARY, rf"(?m)^({re.escape(line)} *:).*", rf"\1 {value}")
    if key:
        edit(folder / DETAIL, rf'("{key}", "value":) [^,]*', rf"\1 {json.dumps(value)}")


def add_error(folder, message):
    entry = {"key": "error", "value": message, "metadata": {"is_error": True}}
    with (folder / DETAIL).open("a") as stream:
        print(":::MLLOG", json.dumps(entry), file=stream)
    set_logged(folder, None, "num_errors", 1)  # MLCommons' first checker reads only this count


@dataclass(frozen=True)
class Tree:
    submitter: Path
    result: Path
    test01: Path
    measurements: Path
    source: Path

    @property
    def system(self):
        return self.submitter / "systems/box.json"

    def describe(self, **fields):
        self.system.write_text(json.dumps(json.loads(self.system.read_text()) | fields))

    def rename(self, old, new):
        """Renames the model's or the scenario's folder, wherever the round has one."""
        for pattern in (f"*/box/{old}", f"*/box/*/{old}"):
            for folder in list(self.submitter.glob(pattern)):
                folder.rename(folder.with_name(new))

    def use_fallback(self):
        scores = {"baseline": "72.615%, good=3068", "compliance": "72.544%, good=3065"}
        for name, score in scores.items():
            put(self.test01, {f"accuracy/{name}_{SCORE}": f"accuracy={score}, total=4225\n"})
        put(self.test01, {"verify_accuracy.txt": "TEST FAIL\n"})


def sound_tree(division="closed", version="v6.1"):
    submitter, place, is_v5 = Path("tree", division, "Example"), "box/rgat/Offline", version < "v6"
    result = submitter / "results" / place
    tree = Tree(
        submitter,
        result,
        (submitter / "compliance" / place if is_v5 else result) / "TEST01",
        submitter / "measurements" / place / "box.json" if is_v5 else result / "measurements.json",
        submitter / ("code" if is_v5 else "src"),
    )
    for folder in (result / RUN, result / "accuracy", tree.test01 / RUN):
        _write_logs(folder, round_named(version).seeds)
    set_logged(result / "accuracy", None, "effective_test_mode", "AccuracyOnly")
    for name, value in (("rng_seed", 720381539243781796), ("sampling_target", 4096)):
        name = f"accuracy_log_{name}"
        set_logged(tree.test01 / RUN, name, f"effective_{name}", value)
    cut, score = "[\n\n...\n\n]", "accuracy=72.879%, good=574565, total=788379"
    put(result / "accuracy", {LOG: cut, SCORE: f"{score}\nhash=0\n", SUMMARY: "No errors\n"})
    put(tree.test01 / "accuracy", {LOG: cut, SCORE: "hash=0\n"})
    put(tree.test01, {f"verify_{name}.txt": "TEST PASS\n" for name in ("accuracy", "performance")})

    who = {"submitter": "Example", "division": division, "status": "rdi"}
    kind = {"system_type": "datacenter", "host_memory_ecc": "yes"}
    kind |= {"number_of_nodes": "1", "accelerators_per_node": "0"}
    put(submitter, {"systems/box.json": json.dumps(dict.fromkeys(FIELDS, "x") | who | kind)})
    measured = {tree.measurements.name: json.dumps(dict.fromkeys(MEASUREMENT_FIELDS, "x"))}
    put(tree.measurements.parent, measured | {"README.md": "x", "user.conf": "#"})
    put(tree.source / "rgat", dict.fromkeys(["main.py", "LICENSE", "requirements.txt"], "x"))
    documents = ["calibration.md", "bandwidth.md", "architecture.md"]
    put(submitter / "documentation", dict.fromkeys(documents, "x"))
    return tree


def _write_logs(folder, seeds):
    folder.mkdir(parents=True)
    for name in (SUMMARY, DETAIL):
        shutil.copy(ROOT / "tests/formats/1/run" / name, folder)
    for line, key, value in [
        ("Samples per second", "result_samples_per_second", 1000),
        ("Max latency (ns)", "result_max_latency_ns", 10**12),
        ("samples_per_query", "effective_samples_per_query", 10**6),
        ("min_duration (ms)", "effective_min_duration_ms", 600_000),
        ("accuracy_sample_count", "effective_accuracy_sample_count", 788_379),
        (None, "qsl_reported_total_count", 788_379),
        (None, "effective_sample_concatenate_permutation", True),
        *((name, f"effective_{name}", seed) for name, seed in zip(SEED_NAMES, seeds, strict=True)),
    ]:
        set_logged(folder, line, key, value)
    equal_issue = "WARNING: sample_concatenate_permutation was set to true."
    edit(folder / SUMMARY, "(?=\nNo warnings)", f"{equal_issue}\n")
