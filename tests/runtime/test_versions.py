from importlib import metadata
from pathlib import Path

import mlperf_loadgen as lg
import pytest

from rgat_bench.host import versions
from rgat_bench.submission.rounds import CURRENT, SEED_NAMES


@pytest.fixture
def checks_with(monkeypatch):
    """Gives the checks' outcomes when these versions are installed. None is for a missing one."""

    def checks(installed):
        def version(name):
            if (found := installed.get(name, "999")) is None:
                raise metadata.PackageNotFoundError(name)
            return found

        monkeypatch.setattr(metadata, "version", version)
        return {check.name: check.passed for check in versions.version_checks()}

    return checks


def test_this_environment_is_within_the_bounds():
    assert False not in [check.passed for check in versions.version_checks()]


def test_this_loadgen_has_what_a_submission_needs():
    """`make test-lowest` runs this on the lowest LoadGen that is allowed."""
    settings = lg.TestSettings()
    settings.FromConfig("", "rgat", "Offline", 0)
    settings.accuracy_sample_count_override = 1
    assert tuple(getattr(settings, name) for name in SEED_NAMES) == CURRENT.seeds


@pytest.mark.parametrize(
    ("installed", "outcomes"),
    [
        ({"mlcommons-loadgen": "6.0.5"}, {"mlcommons-loadgen": False}),
        ({"mlcommons-loadgen": "6.0.15"}, {"mlcommons-loadgen": False}),
        ({"numba": None, "rich": "12.6"}, {"numba": False, "rich": False}),
        ({"triton": "2.3.1", "ray": "2.9"}, {"triton": None, "ray": None}),
        ({"triton": None, "ray": None, "torch": "2.3.0a0+git1"}, {"versions": True}),
        ({"numpy": "unknown"}, {"numpy": None}),
    ],
)
def test_an_old_library_fails_if_a_run_would_use_it(checks_with, installed, outcomes):
    assert checks_with(installed) == outcomes


def test_an_installed_copy_takes_its_bounds_from_its_metadata(checks_with, monkeypatch):
    (folder := Path("site/rgat_bench-9.dist-info")).mkdir(parents=True)
    (folder / "METADATA").write_text(
        "Name: rgat-bench\nVersion: 9\nProvides-Extra: ray\nRequires-Dist: numpy>=1000\n"
        'Requires-Dist: ray>=1000; extra == "ray"\nRequires-Dist: rich>=1000; os_name == "none"\n'
    )
    monkeypatch.syspath_prepend(folder.parent.absolute())
    monkeypatch.setattr(versions, "_PYPROJECT", Path("site/pyproject.toml"))
    assert checks_with({}) == {"numpy": False, "ray": None}
