import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rgat_bench import IGBH, InputError, accuracy
from rgat_bench.harness.accuracy_log import read_answers
from tests.support import ROOT

LOG = Path("log.json")


@pytest.fixture
def labels(small):
    dataset = IGBH(small["dataset_path"])
    return dataset.task.labels_of(dataset.task.query_nodes)


def write_log(answers, dtype="int64"):
    entries = [
        json.dumps(
            {"seq_id": n, "qsl_idx": index, "data": np.array(c, dtype).tobytes().hex().upper()}
        )
        for n, (index, c) in enumerate(answers)
    ]
    LOG.write_text("[\n" + ",\n".join(entries) + "\n]\n")


def score(small, **options):
    return accuracy(mlperf_accuracy_file=LOG, dataset_path=small["dataset_path"], **options)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float32", "int64"])
@pytest.mark.parametrize("told", [False, True])
def test_any_response_type_is_scored(small, labels, dtype, told):
    write_log([(i, label + (i < 50)) for i, label in enumerate(labels)][::-1], dtype)
    assert score(small, dtype=dtype if told else None).passed
    digest = hashlib.sha256(LOG.read_bytes()).hexdigest()
    expected = f"accuracy=75.000%, good=150, total=200\nhash={digest}\n"
    assert Path("accuracy.txt").read_text() == expected


def test_a_sample_counts_once_by_its_first_answer(small, labels):
    write_log([(0, labels[0] + 1), *enumerate(labels), (1, labels[1] + 1)])
    assert (score(small).good, score(small).total) == (199, 200)


def test_a_partial_log_never_poses_as_complete(small, labels):
    write_log(enumerate(labels[:10]))
    assert not score(small).passed
    assert Path("accuracy.txt").read_text().startswith("partial (10 of 200): ")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: "[\n]\n", "is empty"),
        (lambda text: text[:500], "is cut off"),
        (lambda text: f"{text[:500]}\n\n...\n\n{text[-500:]}", "truncated for submission"),
        (lambda text: text.replace('"qsl_idx": 7,', '"qsl_idx": 200,'), "qsl_idx 200"),
        (lambda text: text.replace('0000"', '"', 1), r"\[6, 8\] bytes"),
        (lambda text: text.replace("qsl_idx", "index"), "not a LoadGen accuracy log"),
    ],
)
def test_a_damaged_log_says_how(small, labels, damage, message):
    write_log(enumerate(labels))
    LOG.write_text(damage(LOG.read_text()))
    with pytest.raises(InputError, match=message):
        score(small)
    assert not Path("accuracy.txt").exists()


def test_the_wrong_response_type_is_refused(small, labels):
    write_log(enumerate(labels), "float32")
    with pytest.raises(InputError, match="4-byte responses"):
        score(small, dtype="int64")
    with pytest.raises(InputError, match="read as int32"):
        score(small, dtype="int32")


@pytest.mark.parametrize(("submitter", "dtype"), [("intel", "float32"), ("nvidia", "int64")])
def test_published_logs_are_recognised(shared, submitter, dtype):
    file = shared / f"data/logs/{submitter}_v5.1/accuracy/mlperf_log_accuracy.json"
    with pytest.raises(InputError, match="truncated for submission"):
        read_answers(file)
    LOG.write_text("\n".join(file.read_text().splitlines()[:20]).rstrip(",") + "]")
    classes = read_answers(LOG)[1]
    assert classes.dtype == dtype
    assert 0 < classes.max() < 2983


@pytest.mark.slow
def test_a_long_log_is_never_held_whole():
    """Parsed at once, this one would take over 200 MB."""
    count, log = 500_000, Path("mlperf_log_accuracy.json")
    entries = (f'{{"qsl_idx": {n}, "data": "0100000000000000"}}' for n in range(count))
    log.write_text("[\n" + ",\n".join(entries) + "\n]\n")
    digest = hashlib.sha256(log.read_bytes()).hexdigest()
    Path("accuracy.txt").write_text(
        f"accuracy=100.000%, good={count}, total={count}\nhash={digest}"
    )
    script = f"""
from pathlib import Path
from rgat_bench.harness.accuracy_log import AccuracyLog
from rgat_bench.tools.check import check

def peak():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

before = peak()
assert any("has the hash" in found.detail for found in check(path="."))
assert len(AccuracyLog.read(Path("{log}")).answers) == {count}
print(peak() - before)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    kilobytes = int(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert kilobytes < 80_000


@pytest.mark.parametrize("target", ["copy/tiny/processed/paper/node_label_2K.npy", "log.json"])
def test_the_score_is_never_written_over_the_log_or_the_dataset(igbh_copy, target):
    LOG.write_text('[{"seq_id": 0, "qsl_idx": 0, "data": "0100000000000000"}]')
    before = Path(target).read_bytes()
    with pytest.raises(InputError, match=r"one of the inputs|overwrite the log"):
        accuracy(LOG, dataset_path=igbh_copy, output_file=target)
    assert Path(target).read_bytes() == before
