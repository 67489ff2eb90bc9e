from pathlib import Path

import mlperf_loadgen as lg
import pytest

from rgat_bench import InputError
from rgat_bench.harness.conf import Conf, read_conf
from rgat_bench.harness.plan import loaded_samples
from tests.support import rules_of

ROOT = Path(__file__).parents[2]
SCENARIOS = ["Offline", "Server", "SingleStream", "MultiStream"]
CLEAN = "rgat.Offline.target_qps = 12.5\n*.*.min_duration = 1000000\n"


def fields(test):
    return {name: getattr(test, name) for name in dir(test) if name.islower() and name[0] != "_"}


def conf(text):
    Path("user.conf").write_bytes(text.encode())
    return read_conf(Path("user.conf"), "rgat")


def settings_for(text="", samples=788_379, audit="", **flags):
    options = {"dataset_path": "igbh"} | flags
    return rules_of(options, conf(text), conf(audit) if audit else Conf(), samples).test_settings()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_mlperf_conf_states_what_loadgen_applies(scenario):
    built_in, stated = lg.TestSettings(), lg.TestSettings()
    assert built_in.FromConfig("", "rgat", scenario, 0) == 0
    assert stated.FromConfig(str(ROOT / "mlperf.conf"), "rgat", scenario, 2) == 0
    for line in (ROOT / "mlperf.conf").read_text().splitlines():
        if "_seed = " in line:  # LoadGen takes seeds from no file
            key, value = line.removeprefix("rgat.*.").split(" = ")
            setattr(stated, key, int(value))
    applied = {name: value for name, value in fields(built_in).items() if "test05" not in name}
    assert {name: fields(stated)[name] for name in applied} == applied


def test_the_shipped_user_conf_changes_nothing():
    assert not read_conf(ROOT / "user.conf", "rgat").values


def test_the_full_rules_apply_every_time():
    for _ in range(3):
        test = settings_for("rgat.Offline.target_qps = 5")
        assert (test.min_duration_ms, test.min_query_count) == (600_000, 788_379)
        assert test.sample_concatenate_permutation
        assert test.qsl_rng_seed != 0


def test_flags_beat_user_conf_and_an_audit_file_beats_both():
    text = "*.*.min_duration = 7000\nrgat.Offline.target_qps = 5\n*.*.target_qps = 9"
    assert settings_for(text).offline_expected_qps == 5
    test = settings_for(text, qps=3, time=2)
    assert (test.offline_expected_qps, test.min_duration_ms) == (3, 2000)
    assert settings_for(accuracy=True, audit="*.*.mode = 2").mode == lg.TestMode.PerformanceOnly


def test_no_more_samples_are_loaded_than_exist_or_are_asked_for():
    assert loaded_samples(settings_for(samples=64), 64) == 64
    assert loaded_samples(settings_for(performance_sample_count=9), 64) == 9


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", ""),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("\n", "#caf\u00e9\n\n"),
        CLEAN.strip(),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", "01000000"),
        CLEAN + "llama2-70b.Server.ttft_latency = 2000\nllama3.1-8b.*.min_duration = 1\n",
    ],
)
def test_a_conf_as_users_save_it_gives_the_clean_ones_settings(text, caplog):
    test = settings_for(text)
    assert (test.offline_expected_qps, test.min_duration_ms) == (12.5, 1_000_000)
    assert not caplog.records


@pytest.mark.parametrize(
    ("line", "nearest"),
    [
        ("rgat.Ofline.target_qps = 5", "'Offline'"),
        ("rgat.offline.target_qps = 5", "'Offline'"),
        ("R-GAT.Offline.target_qps = 5", "'rgat'"),
        ("*.Offline.performance_sample_count = 5", "'performance_sample_count_override'"),
        ("*.*.qsl_rng_seed = 5", "fixed"),
    ],
)
def test_a_line_that_loadgen_would_pass_over_gets_a_warning(line, nearest, caplog):
    assert conf(f"{CLEAN}{line}") == conf(CLEAN)
    assert "user.conf line 3" in caplog.text
    assert nearest in caplog.text


@pytest.mark.parametrize(
    "line",
    [
        "target_qps = 5",
        "*.*.target_qps 5",
        "*.*.target_qps = 25,000",
        "*.*.target_qps = -1",
        "*.*.target_qps = 0",
        "*.*.target_qps =",
        "*.*.min_duration = 0.5",
    ],
)
def test_an_ambiguous_line_is_refused_by_number(line):
    with pytest.raises(InputError, match=r"user\.conf line 2"):
        conf(f"# comment\n{line}")


def test_a_conf_in_another_encoding_names_the_cause():
    Path("user.conf").write_text(CLEAN, encoding="utf-16")
    with pytest.raises(InputError, match="not saved as UTF-8"):
        read_conf(Path("user.conf"), "rgat")
