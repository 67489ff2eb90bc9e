import json
import shlex
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from rgat_bench import InputError, compare, report, run
from rgat_bench.analysis.compare_result import CompareResult
from rgat_bench.analysis.intervals import Change, interval_of_mean
from rgat_bench.analysis.trials import Trial, rounds
from rgat_bench.cli.main import main
from tests.support import PROGRAM, flags

TIMED = {"backend": "tests.plugins:Timed", "max_batchsize": 50, "time": 0.2, "device": "cpu"}


def simulated(rng, true_change, noise, max_pairs, tolerance=0.01):
    """Stops as `compare` does, and also says whether any interval on the way missed the truth."""
    sides = [
        SimpleNamespace(speed=lambda mean=mean: mean * (1 + noise * rng.standard_normal()))
        for mean in (1, 1 + true_change)
    ]
    has_missed = False
    for pairs in rounds(sides):
        change = Change.of(pairs)
        low, high = change.interval or (-1, np.inf)
        has_missed |= not low <= true_change <= high
        if change.is_tight(tolerance) or len(pairs) == max_pairs:
            return change.verdict(tolerance), has_missed


@pytest.mark.parametrize("max_pairs", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_equal_sides_are_called_different_in_at_most_one_trial_in_twenty(max_pairs):
    rng = np.random.default_rng(0)
    verdicts, misses = zip(*(simulated(rng, 0, 0.1, max_pairs) for _ in range(1000)), strict=True)
    assert np.isin(verdicts, ["faster", "slower"]).mean() <= np.mean(misses) <= 0.05


@pytest.mark.parametrize(
    ("change", "verdict"), [(-0.04, "slower"), (0.04, "faster"), (0, "the same")]
)
def test_a_change_of_four_percent_is_found_in_noise_of_two(change, verdict):
    rng = np.random.default_rng(1)
    assert [simulated(rng, change, 0.02, 400)[0] for _ in range(20)].count(verdict) >= 18


def test_a_drift_does_not_pass_for_a_change():
    clock = iter(1.02 ** np.arange(100))
    pairs = next(p for p in rounds([SimpleNamespace(speed=clock.__next__)] * 2) if len(p) == 10)
    assert Change.of(pairs).estimate == pytest.approx(0, abs=1e-9)


def test_the_interval_of_a_mean_is_students():
    assert interval_of_mean(np.exp([0, 2])) == pytest.approx(
        np.exp([1 - 12.7062, 1 + 12.7062]), rel=1e-4
    )
    assert interval_of_mean([5]) is None


@pytest.mark.parametrize(
    ("ratios", "passed", "said"),
    [
        ([0.02], False, "fewer than 4 pairs"),
        ([2, 2, 3], False, "fewer than 4 pairs"),
        ([0.9, 0.02, 0.5, 0.98], False, "every pair lost by more than 1%"),
        ([0.9, 0.02, 0.5, 0.995], True, "It passes"),
    ],
)
@pytest.mark.parametrize("is_latency", [False, True])
def test_an_undecided_comparison_passes_only_with_some_evidence(ratios, passed, said, is_latency):
    change = Change.of([(1, ratio) for ratio in ratios])
    result = CompareResult(
        **{"time": 0, "system": {}, "base": "", "new": "", "tolerance": 0.01, "demo": False},
        metric="90th percentile latency in ms" if is_latency else "samples/s",
        pairs=[(1, 1 / ratio if is_latency else ratio) for ratio in ratios],
        change=change.estimate,
        interval=change.interval,
        verdict=change.verdict(0.01),
    )
    assert (result.verdict, result.passed) == ("undecided", passed)
    assert "undecided" in result.headline()
    assert said in result.headline()


@pytest.fixture
def modelled(monkeypatch, small):
    """Each batch takes what `--seconds` says, by a model and not by a clock."""
    real, rng = run(**small | TIMED | {"time": None}, seconds=0.001, count=50), Random(0)

    def trial(seconds=0.1, **options):
        rate = 50 / float(seconds) * rng.lognormvariate(0, 0.003)
        return Trial(real.performance.model_copy(update={"samples_per_second": rate}), real)

    monkeypatch.setattr("rgat_bench.analysis.trials.own_trial", trial)


@pytest.mark.slow
def test_a_slowdown_of_four_percent_exits_with_3(modelled, small, capsys):
    sides = ["--base=--seconds 0.1", "--new", "--seconds=0.10417"]
    assert main(["compare", *sides, *flags(small | TIMED), "--output", "guard"]) == 3
    saved = json.loads(Path("guard/compare.json").read_text())
    assert saved["verdict"] == "slower"
    assert saved["change"] == pytest.approx(-0.04, abs=0.01)
    printed = capsys.readouterr().out
    assert "The new side is slower" in printed
    base, new = (float(line.split()[2]) for line in printed.splitlines()[1:3])
    assert new / base - 1 == pytest.approx(saved["change"], abs=1e-4)  # one ratio
    assert max(map(len, printed.splitlines())) <= 100
    assert "The new side is slower" in report("guard").read_text().partition("</header>")[0]


def test_a_slowdown_within_the_tolerance_passes(modelled, small):
    result = compare({}, {"seconds": 0.102}, **small, **TIMED, tolerance=0.1)
    assert (result.verdict, result.passed) == ("the same", True)


@pytest.mark.slow
def test_two_commands_are_compared_until_the_budget_is_spent(small):
    base, new = (shlex.join([*PROGRAM, "--seconds", seconds]) for seconds in ("0.1", "0.05"))
    result = compare(base, new, **small, **TIMED, budget=1)
    assert (len(result.pairs), result.verdict, result.passed) == (1, "undecided", False)
    assert result.change == pytest.approx(result.pairs[0][1] / result.pairs[0][0] - 1)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("--fanouts 2,2,2", "differ in their fan-outs"),
        ("--dtpye int8", "in `new`: unrecognized arguments"),
        ("--accuracy", "which compare sets itself"),
        ("--scenario Server", "one scenario other than Server"),
        ("--seed 'a", "No closing quotation"),
    ],
)
def test_sides_that_cannot_be_compared_are_refused(small, new, message):
    with pytest.raises(InputError, match=message):
        compare(new=new, **small, backend="null")
