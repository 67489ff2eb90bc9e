"""`verify` is tried on backends whose truth is known."""

import json
from pathlib import Path

import numpy as np
import pytest
from torch.testing import assert_close
from torch_geometric import nn as pyg

from rgat_bench import report, submit, verify
from rgat_bench.cli.main import main
from rgat_bench.engine.checking import oracle
from tests.support import cpu_and_gpu, expected_logits, flags, medium_case
from tests.users import as_if_trained, plain_graph

pytestmark = pytest.mark.slow

CASES = ["full", "ragged", "single", "repeated seeds", "isolated nodes", "hubs", "every relation"]


def verified(small, plugin):
    return verify(**small, backend=f"tests.plugins:{plugin}", max_batchsize=40, device="cpu")


@cpu_and_gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"feature_dtype": "int8"},
        {"dtype": "bf16", "feature_dtype": "int8", "draws": "fresh"},
        pytest.param({"backend": "pyg", "sampling": "disjoint"}, marks=pytest.mark.slow),
        pytest.param({"backend": "static", "pack_seeds": 8}, marks=pytest.mark.slow),
        pytest.param({"workers": 1}, marks=pytest.mark.slow),
        pytest.param({"backend": "dgl", "sampler": "dgl"}, marks=pytest.mark.dgl, id="dgl"),
        pytest.param({"sampler": "graphbolt"}, marks=pytest.mark.dgl, id="dgl-graphbolt"),
    ],
)
def test_our_backends_pass(small, options, device):
    result = verify(**small, **options, max_batchsize=40, device=device)
    assert result.passed
    assert [case.name for case in result.cases][: len(CASES)] == CASES
    assert result.agreement > 0.95
    assert (
        0
        < result.largest_error
        <= result.tolerance
        == (0.1 if "feature_dtype" in options else 1e-4)
    )


@pytest.mark.parametrize("fanouts", [[2, 2], [-1, -1]])
@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_a_users_module_passes_with_either_way_of_counting_degrees(backend, fanouts):
    module = as_if_trained(pyg.GCN(12, 8, 2, 5), data := plain_graph())
    result = verify(dataset=data, model=module, backend=backend, fanouts=fanouts, device="cpu")
    assert result.passed
    assert not result.samples_for_itself


@pytest.mark.parametrize(
    ("plugin", "failing"),
    [("WrongWhenAlone", ["single"]), ("WrongForRepeats", ["repeated seeds"]), ("Echo", None)],
)
def test_a_fault_is_found_in_the_case_that_shows_it(small, plugin, failing):
    found = [case.name for case in verified(small, plugin).cases if not case.passed]
    assert found == CASES if failing is None else set(found) - {"hubs"} == set(failing)


@pytest.mark.parametrize(
    "plugin",
    [
        *("IgnoresConferences", "GivesZeros", "DrawsTooFew", "ErasesAuthors", "ReusesItsBuffer"),
        "SamplesForItselfAndIgnoresConferences",
    ],
)
def test_a_wrong_backend_fails(small, plugin):
    result = verified(small, plugin)
    assert not result.passed
    assert result.largest_error > 10 * result.tolerance


@pytest.mark.parametrize(
    "plugin",
    ["GivesClasses", "SplitsBatches", "SamplesForItself", "SamplesForItselfAndGivesClasses"],
)
def test_a_right_backend_passes_however_it_samples_and_answers(small, plugin):
    result = verified(small, plugin)
    assert (result.passed, result.agreement) == (True, 1)
    assert result.gives_logits == ("Classes" not in plugin)
    assert result.samples_for_itself == ("Itself" in plugin)


def test_the_command_shows_the_worst_sample_and_exits_with_3(small, capsys):
    options = small | {"backend": "tests.plugins:WrongWhenAlone", "max_batchsize": 8}
    assert main(["verify", *flags(options), "--output", "checked"]) == 3
    saved, printed = json.loads(Path("checked/verify.json").read_text()), capsys.readouterr().out
    worst = saved["cases"][CASES.index("single")]["worst"]
    assert worst["found_class"] == worst["expected_class"] + 1
    assert f"The worst sample is node {worst['node']}," in printed
    assert max(map(len, printed.splitlines())) <= 100
    assert "is WRONG" in report("checked").read_text()


def test_submit_makes_no_run_with_a_wrong_backend(small):
    options = {"submitter": "Example", "division": "open", "quick": True}
    submission = submit(**small, **options, backend="tests.plugins:GivesZeros")
    assert [(check.name, check.passed) for check in submission.checks] == [("verify", False)]
    assert not list(Path("output").rglob("mlperf_log_*"))


@pytest.mark.parametrize("disjoint", [False, True])
def test_the_oracle_gives_the_same_logits_in_pieces(monkeypatch, disjoint):
    workload, seeds = medium_case(disjoint=disjoint, max_batchsize=60)
    monkeypatch.setattr(oracle, "_VALUES_AT_ONCE", 20_000)
    monkeypatch.setattr(oracle, "_VALUES_PER_BATCH", 100_000)
    plain = oracle.Oracle(workload.model.as_oracle(None), oracle.stored_rows(workload.features))
    places = plain.places_to_compare(subgraph := workload.sampler.sample(seeds))
    assert 8 <= len(places) < 60 == places[-1] + 1
    expected = expected_logits(workload, seeds)[places]
    assert_close(plain.logits(subgraph, places).numpy(), np.asarray(expected), rtol=0, atol=1e-6)
