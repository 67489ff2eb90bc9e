from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rgat_bench import InputError
from rgat_bench.harness.conf import _KEYS, Conf, read_conf
from rgat_bench.harness.plan import planned_samples, planned_seconds
from tests.support import mutations, rules_of

SOUND = b"rgat.Offline.target_qps = 24000.5 # note\r\n*.*.min_duration=600000\n"
NUMBERS = st.integers(0, 2**65) | st.floats(0) | st.sampled_from([0, 1, "1e15", "1e-99", "9" * 400])
LINES = st.lists(st.tuples(st.sampled_from(sorted(_KEYS)), NUMBERS), max_size=3).map(
    lambda lines: "".join(f"*.*.{key} = {value}\n" for key, value in lines).encode()
)


@given(
    mutations(SOUND) | LINES, st.sampled_from(["Offline", "Server", "SingleStream", "MultiStream"])
)
def test_any_bytes_give_loadgens_settings_or_an_input_error(content, scenario):
    Path("user.conf").write_bytes(content)
    with suppress(InputError):
        rules = rules_of({"scenario": scenario}, read_conf(Path("user.conf"), "rgat"), Conf(), 99)
        rules.check()
        assert planned_samples(rules.test_settings(), 99) >= 0
        assert planned_seconds(rules.test_settings(), 99) >= 0


def test_the_bytes_that_are_mutated_give_their_settings():
    Path("user.conf").write_bytes(SOUND)
    rules = rules_of({"scenario": "Offline"}, read_conf(Path("user.conf"), "rgat"), Conf(), 99)
    rules.check()
    test = rules.test_settings()
    assert (test.offline_expected_qps, test.min_duration_ms) == (24000.5, 600_000)


def test_a_latency_that_loadgen_cannot_hold_is_refused():
    Path("user.conf").write_text("*.*.target_latency = 1e15")
    with pytest.raises(InputError, match="line 1: target_latency cannot be 1e15"):
        read_conf(Path("user.conf"), "rgat")
