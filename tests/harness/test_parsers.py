"""Seeded properties of our own parsers: saving never changes a result, and damage is named."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rgat_bench import InputError, check, report
from rgat_bench.harness.accuracy_log import read_answers
from rgat_bench.harness.conf import read_conf
from rgat_bench.harness.logs import DetailLog
from rgat_bench.harness.summary_log import SummaryLog
from rgat_bench.submission.system import read_overrides
from tests.support import ROOT

FILE = Path("saved.txt")
RUN = ROOT / "tests/formats/1/run"
saving = st.tuples(st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n"]), st.booleans())
gaps = st.text(" \t", max_size=2)
names = st.tuples(
    st.sampled_from(["rgat", "*"]),
    st.sampled_from(["Offline", "Server", "*"]),
    st.sampled_from(["min_duration", "min_query_count", "target_qps"]),
)


def save(file, text, manner):
    bom, line_end, strips = manner
    file.write_bytes((bom + (text.strip() if strips else text).replace("\n", line_end)).encode())


def complaint(work):
    """Any other error fails the test."""
    try:
        work()
    except InputError as error:
        return str(error)


def damaged(data, content):
    start = data.draw(st.integers(0, len(content)))
    end = data.draw(st.sampled_from([start, start + 1, start + 40, len(content)]))
    return content[:start] + data.draw(st.binary(max_size=3)) + content[end:]


@given(st.dictionaries(names, st.integers(1, 2**63)), saving, gaps, st.text("#=. é", max_size=5))
def test_a_conf_reads_the_same_however_it_is_saved(values, manner, gap, comment):
    lines = (f"{gap}{'.'.join(k)}{gap}={gap}{v}{gap}#{comment}\n{gap}\n" for k, v in values.items())
    save(FILE, "".join(lines), manner)
    assert read_conf(FILE, "rgat").values == values


@given(st.lists(st.integers(1, 2982), min_size=1), st.sampled_from(["<i8", "<i4", "<f4"]), saving)
def test_an_accuracy_log_reads_the_same_however_it_is_saved(classes, dtype, manner):
    responses = (value.tobytes().hex() for value in np.array(classes, dtype))
    entries = [{"qsl_idx": index, "data": data} for index, data in enumerate(responses)]
    save(FILE, json.dumps(entries, indent=1) + "\n", manner)
    assert read_answers(FILE)[1].tolist() == classes


@given(st.text(min_size=1), saving)
@pytest.mark.slow
def test_a_system_descriptions_text_stays_text(notes, manner):
    save(FILE, json.dumps({"hw_notes": notes}, indent=1, ensure_ascii=False), manner)
    assert read_overrides(FILE, "Example", "open") == {"hw_notes": notes}


@given(saving)
def test_loadgens_logs_read_the_same_however_they_are_saved(manner):
    for name in ("mlperf_log_summary.txt", "mlperf_log_detail.txt"):
        save(Path(name), (RUN / name).read_text(), manner)
    assert SummaryLog.read(Path()).values == SummaryLog.read(RUN).values
    assert DetailLog.read(Path(name)) == DetailLog.read(RUN / name)


@pytest.mark.parametrize(
    ("read", "content"),
    [
        (lambda file: read_conf(file, "rgat"), b"rgat.Offline.target_qps = 12.5\n*.*.mode = 2\n"),
        (
            read_answers,
            b'[\n{"qsl_idx": 1, "data": "02000000"},\n{"qsl_idx": 0, "data": "01000000"}]',
        ),
        (
            lambda file: read_overrides(file, "a", "open"),
            b'{"status": "rdi", "number_of_nodes": 2}',
        ),
    ],
)
@given(data=st.data())
def test_damage_raises_only_an_error_that_names_the_file(read, content, data):
    FILE.write_bytes(damaged(data, content))
    assert FILE.name in (complaint(lambda: read(FILE)) or FILE.name)


@pytest.mark.parametrize(
    "name", ["mlperf_log_summary.txt", "mlperf_log_detail.txt", "results.json"]
)
@settings(max_examples=30)
@given(data=st.data())
@pytest.mark.slow
def test_a_damaged_run_is_still_checked_and_reported_or_named(name, data):
    for file in RUN.iterdir():
        content = file.read_bytes()
        Path(file.name).write_bytes(damaged(data, content) if file.name == name else content)
    assert any(finding.passed is False for finding in check(path="."))
    assert name in (complaint(lambda: report(paths=".")) or name)


@pytest.mark.parametrize(
    ("logged", "reason"),
    [({"early_stopping_met": False}, "too few queries"), ({}, "its log does not say why")],
)
def test_an_invalid_run_always_has_a_reason(logged, reason):
    values = {"result_validity": "INVALID", "result_invalid_reason": " "} | logged
    (found,) = DetailLog(values, []).invalid_reasons()
    assert reason in found
