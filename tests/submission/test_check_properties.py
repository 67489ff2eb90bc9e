"""Seeded properties: any bytes in LoadGen's logs, or in a tree, give a result or an InputError."""

import json
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rgat_bench import InputError, check
from rgat_bench.harness import accuracy_log
from rgat_bench.harness.accuracy_log import AccuracyLog, StatedScore, read_answers
from rgat_bench.harness.logs import DetailLog
from rgat_bench.harness.summary_log import SummaryLog
from tests.submission.trees import DETAIL, LOG, SCORE, SUMMARY, put, sound_tree
from tests.support import ROOT

RUN = ROOT / "tests/formats/1/run"
ANSWERS = (
    "[\n" + ",\n".join(f'{{ "qsl_idx" : {n}, "data" : "02000000" }}' for n in (1, 0)) + "\n]\n"
)
# Random bytes seldom get past a JSON parser, so most changes swap a token for another.
TOKEN = re.compile(rb'"[^"\n]*"|[\w.]+')
ODD = [
    *(b"0", b"-1", b"1.5", b"1.2.3", b"1e999", b"9" * 400, b"NaN", b"nan", b"true", b"null"),
    *(
        b'""',
        b'"x"',
        b"[]",
        b"[1]",
        b"{}",
        b'"\\ud800"',
        "²".encode(),
        b'"Server"',
        b"SingleStream",
    ),
]
# Most of a detail log is never read.
READ = re.compile(rb'"key": ("(?:effective|result|sut|qsl)_[^"]*"), "value": ([^,]*)')


@st.composite
def mutated(draw, content):
    spans = [found.span(part) for found in READ.finditer(content) for part in (1, 2)]
    spans = spans or [found.span() for found in TOKEN.finditer(content)]
    if spans and draw(st.integers(0, 3)):
        (start, end), new = draw(st.sampled_from(spans)), draw(st.sampled_from(ODD))
    else:
        start, new = draw(st.integers(0, len(content))), draw(st.binary(max_size=8))
        end = draw(st.sampled_from([start, start + 1, start + 40, len(content)]))
    return content[:start] + new + content[end:]


def use_summary(file):
    log = SummaryLog.read(file.parent)
    return log.is_valid, log.headline, log.latencies, log.settings


def use_detail(file):
    log = DetailLog.read(file)
    return log.mode, log.effective_settings, log.invalid_reasons(), log.latencies, log.performance()


def use_answers(file):
    log = AccuracyLog.read(file)
    assert log.indices.shape == log.answers.shape == (len(log.indices),)
    assert log.indices.tolist() == [entry["qsl_idx"] for entry in json.loads(file.read_bytes())]


@pytest.mark.parametrize(
    ("name", "use", "content"),
    [
        (SUMMARY, use_summary, (RUN / SUMMARY).read_bytes()),
        (DETAIL, use_detail, (RUN / DETAIL).read_bytes()),
        (LOG, use_answers, ANSWERS.encode()),
        (SCORE, StatedScore.read, b"accuracy=72.879%, good=574565, total=788379\nhash=0\n"),
    ],
    ids=["summary", "detail", "answers", "score"],
)
@settings(max_examples=100)
@given(data=st.data())
def test_a_log_is_read_or_refused_by_name(name, use, content, data):
    Path(name).write_bytes(data.draw(mutated(content)))
    message = name
    try:
        use(Path(name))
    except InputError as error:
        message = str(error)
    assert name in message


@given(st.lists(st.integers(0, 40), min_size=1), st.integers(50, 200), st.sampled_from([None, 1]))
def test_answers_read_the_same_wherever_the_blocks_end(indices, block_bytes, indent):
    entries = [{"qsl_idx": index, "data": f"{n:02x}"} for n, index in enumerate(indices[:256])]
    (file := Path(LOG)).write_text(json.dumps(entries, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accuracy_log, "_BLOCK_BYTES", block_bytes)
        assert [found.tolist() for found in read_answers(file)] == [
            indices[:256],
            list(range(len(entries))),
        ]
        assert accuracy_log.count_samples(file) == len(set(indices[:256]))


@pytest.mark.parametrize(("division", "version"), [("closed", "v6.1"), ("open", "v5.1")])
def test_a_tree_with_one_file_changed_is_checked_or_refused(division, version):
    tree = sound_tree(division, version)
    tree.use_fallback()
    put(tree.submitter, {"model_mapping.json": '{"narrow": "rgat"}'})
    put(tree.test01 / "accuracy", {LOG: ANSWERS})
    put(tree.result / "performance/run_1", {"results.json": (RUN / "results.json").read_text()})
    files = sorted(file for file in Path("tree").rglob("*") if file.suffix in (".txt", ".json"))
    assert any(finding.passed for finding in check(path="tree", round=version))

    @settings(max_examples=40)
    @given(st.sampled_from(files), st.data())
    def holds(file, data):
        file.write_bytes(data.draw(mutated(content := file.read_bytes())))
        try:
            with suppress(InputError):
                for finding in check(path="tree", round=version):
                    finding.detail.encode()  # as printing it would
        finally:
            file.write_bytes(content)

    holds()
