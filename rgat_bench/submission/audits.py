"""Defines the settings and pass criteria of MLPerf's compliance tests."""

from rgat_bench.harness.conf import Conf
from rgat_bench.harness.summary_log import SummaryLog
from rgat_bench.submission.rounds import Round

VERIFY_ACCURACY = "verify_accuracy.txt"
VERIFY_PERFORMANCE = "verify_performance.txt"
FALLBACK_FILES = ("baseline_accuracy.txt", "compliance_accuracy.txt")
_PERFORMANCE_MODE = 2
_SHORT_LATENCY_NS = {"SingleStream": 200_000, "MultiStream": 1_600_000}


def audit_settings(test: str, mlperf_round: Round) -> dict[str, int]:
    return {
        "TEST01": {
            "accuracy_log_rng_seed": mlperf_round.test01_seed,
            "accuracy_log_sampling_target": 4096,
        },
        "TEST04": {
            "performance_issue_unique": 0,
            "performance_issue_same": 1,
            "performance_issue_same_index": 3,
        },
    }[test]


def audit_conf(test: str, mlperf_round: Round) -> Conf:
    settings = {"mode": _PERFORMANCE_MODE} | audit_settings(test, mlperf_round)
    return Conf({("*", "*", key): value for key, value in settings.items()})


def unapplied(test: str, mlperf_round: Round, audited: SummaryLog) -> list[str]:
    """Lists the test's settings that LoadGen did not apply."""
    wanted = audit_settings(test, mlperf_round)
    return [key for key, value in wanted.items() if audited.number(key) != value]


def compare_speed(test: str, plain: SummaryLog, audited: SummaryLog) -> tuple[bool, str]:
    """Returns whether the scores pass, and a comparison. The caller checks that both are VALID."""
    if not (plain.score and audited.score):
        return False, "there were too few queries to estimate the latency"
    ratio = audited.score / plain.score
    slack = 0.2 if plain.score <= _SHORT_LATENCY_NS.get(plain.scenario, 0) else 0.1
    if test == "TEST01":
        passed = 1 - slack <= ratio <= 1 + slack
        limit = f"within {slack:.0%}"
    else:
        speed_up = ratio if plain.is_rate else 1 / ratio
        passed = speed_up < 1 + slack
        limit = f"at most {slack:.0%} faster"
    figures = f"{audited.with_unit(audited.score)} against {plain.headline}"
    return passed, f"{figures} ({ratio - 1:+.1%}; {limit} passes)"


def accuracies_agree(baseline: float, compliance: float) -> bool:
    """Applies TEST01's fallback criterion, which is for a system whose answers vary."""
    return baseline > 0 and compliance > 0 and abs(1 - baseline / compliance) <= 0.01
