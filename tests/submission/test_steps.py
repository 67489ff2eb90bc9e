"""A finished step is kept only while its files are as its run left them."""

import json
import shutil
from pathlib import Path

import pytest

from rgat_bench.host import code
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.submission import audits, steps
from rgat_bench.submission.inputs import checked_inputs
from rgat_bench.submission.rounds import CURRENT

LOGS = ["step.json", "results.json", "mlperf_log_summary.txt", "mlperf_log_detail.txt"]
FILES = [
    *(f"performance/run_1/{name}" for name in LOGS),
    *(f"accuracy/{name}" for name in [*LOGS, "mlperf_log_accuracy.json", "accuracy.txt"]),
    "TEST01/mlperf_log_accuracy.json",
]
DAMAGE = {
    "emptied": lambda text: b"",
    "halved": lambda text: text[: len(text) // 2],
    "a line short": lambda text: b"".join(text.splitlines(keepends=True)[:-1]),
    "partly zeroed": lambda text: text[:30] + bytes(8) + text[38:],
    "deleted": None,
}


class RedoneError(Exception):
    pass


def make_all(inputs, folder):
    with steps.steps_in(folder, inputs) as made:
        made.performance()
        made.accuracy()
        made.run("TEST01", Path("TEST01"), None, audits.audit_conf("TEST01", CURRENT))


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    options = small | {"backend": "null", "count": 50}
    inputs, folder = checked_inputs(RunSettings.of(options)), tmp_path_factory.mktemp("runs")
    make_all(inputs, folder)
    return inputs, folder


@pytest.fixture
def redone(finished, monkeypatch):
    """Resumes in a copy of the finished runs, and gives the first that would be made again."""

    def refuse(settings):
        raise RedoneError(settings.output)

    def resume(**changes):
        try:
            make_all(inputs._replace(identity=inputs.identity | changes), Path("runs"))
        except RedoneError as error:
            return error.args[0]

    inputs, folder = finished
    shutil.copytree(folder, "runs")
    monkeypatch.setattr(steps, "make_run", refuse)
    return resume


def record_as_version_0_1_0():
    for file in Path("runs").rglob("step.json"):
        record = json.loads(file.read_text())
        for name in ("checksums", "draws", "placement"):
            record.pop(name, None)
        record["system"].pop("ecc", None)
        file.write_text(json.dumps(record, indent=1))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_step_is_redone(redone, name, damage):
    if DAMAGE[damage]:
        (file := Path("runs", name)).write_bytes(DAMAGE[damage](Path("runs", name).read_bytes()))
    else:
        (file := Path("runs", name)).unlink()
    assert redone() == file.parent


def test_one_changed_digit_is_noticed(redone):
    file = Path("runs/accuracy/mlperf_log_detail.txt")
    file.write_text(file.read_text().replace("1", "2", 1))
    assert redone() == file.parent


def test_an_older_record_opens_and_its_run_is_made_again(redone):
    assert redone() is None
    record_as_version_0_1_0()
    assert redone()
    assert len(list(Path("runs").rglob("results.json"))) == len(
        list(Path("runs").rglob("step.conf"))
    )


def test_another_machine_keeps_nothing(redone, finished):
    assert redone(system=finished[0].identity["system"] | {"cpu": "another"})


def test_a_change_to_a_plugin_or_to_what_it_imports_keeps_nothing(small):
    def identity(text):
        Path("helper.py").write_text(text)
        return checked_inputs(RunSettings.of(small | {"backend": "mine:Echo"})).identity

    Path("mine.py").write_text("import helper\nfrom tests.plugins import Echo")
    assert identity("WIDTH = 1") == identity("WIDTH = 1") != identity("WIDTH = 16")


def test_a_change_to_our_own_code_changes_its_digest(monkeypatch):
    shutil.copytree(code._PACKAGE, "moved", ignore=shutil.ignore_patterns("__pycache__"))
    before = code.package_digest()
    monkeypatch.setattr(code, "_PACKAGE", Path("moved"))
    assert code.package_digest() == before
    Path("moved/errors.py").write_text("")
    assert code.package_digest() != before
