"""The outputs and the labels choose the task, and each score is its textbook definition."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import nn as pyg

import rgat_bench
from rgat_bench import InputError, RunError
from rgat_bench.datasets.opening import open_dataset
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.graph.scoring import Scoring
from rgat_bench.harness.metrics import scores_of
from tests.users import Around, plain_graph, whole_graph_output

NAN = float("nan")


def pairwise_auc(truth, scores):
    gaps = scores[truth == 1][:, None] - scores[truth == 0]
    return float((gaps > 0).mean() + (gaps == 0).mean() / 2)


def mean_precision(truth, scores):
    return float(np.mean([truth[scores >= own].mean() for own in scores[truth == 1]]))


def task_for(labels, outputs, metric=None):
    data, rows = plain_graph(), np.array(labels)
    data.y = torch.tensor(np.resize(rows, (150, *rows.shape[1:])))
    return Scoring.of(open_dataset(DataSettings.of({"dataset": data})), outputs, metric)


@pytest.mark.parametrize(
    ("labels", "outputs", "metric", "kind", "takes_outputs"),
    [
        ([0, 1, 2], 3, None, "classes", False),
        ([0.0, 1.0, 2.0, NAN], 3, None, "classes", False),
        ([0, 1, -1], 2, None, "classes", True),
        ([0, 1], 2, "accuracy", "classes", False),
        ([0, 1, 2], 3, "roc-auc", "classes", True),
        ([0.0, 1.0, NAN], 1, None, "yes or no", True),
        ([0, 1], 1, "mae", "regression", True),
        ([0, 1, -1], 1, "mae", "regression", True),
        ([0, 1, -1], 1, "roc-auc", "yes or no", True),
        ([0, 1, 5], 1, None, "regression", True),
        ([[0, 1], [1, 1]], 2, None, "yes or no", True),
        ([[0, 1.5], [1, NAN]], 2, None, "regression", True),
    ],
)
def test_the_outputs_and_the_labels_choose_the_task(labels, outputs, metric, kind, takes_outputs):
    task = task_for(labels, outputs, metric)
    assert (task.kind, task.takes_outputs) == (kind, takes_outputs)


@pytest.mark.parametrize(
    ("labels", "outputs", "metric", "message"),
    [
        ([0.5, 1], 3, None, "not classes"),
        ([[0, 1]], 3, None, "3 outputs, and each node has 2"),
        ([0, 1, 2], 3, "mae", "3 outputs, and each node has 1"),
        ([0, 1, -1], 1, None, "only -1, 0 and 1; give --metric"),
        ([0, 2], 1, "roc-auc", "takes only 0 and 1"),
        ([-2.5, NAN], 1, None, "25 of its 50 nodes have none"),
    ],
)
def test_labels_that_do_not_fit_are_named(labels, outputs, metric, message):
    with pytest.raises(InputError, match=message):
        task_for(labels, outputs, metric).require_labels("scoring")


@given(st.integers(0, 10**6), st.integers(1, 3))
def test_rankings_follow_their_definitions_with_ties_and_missing_labels(seed, outputs):
    rng = np.random.default_rng(seed)
    truth, logits = rng.choice([0, 1, NAN], (40, outputs)), rng.integers(-3, 4, (40, outputs))
    truth[:2] = [[0], [1]]
    scoring = Scoring(SimpleNamespace(task=None), outputs, "yes or no", "roc-auc", True, truth)
    found = scores_of(scoring, np.arange(40), logits)
    known = [(t[t >= 0], s[t >= 0]) for t, s in zip(truth.T, logits.T, strict=True)]
    assert found["roc_auc"] == pytest.approx(np.mean([pairwise_auc(*each) for each in known]))
    assert found["average_precision"] == pytest.approx(
        np.mean([mean_precision(*each) for each in known])
    )
    hits, said = ((logits > 0) & (truth == 1)).sum(), ((logits > 0) & (truth >= 0)).sum()
    assert found["f1"] == pytest.approx(2 * hits / (said + (truth == 1).sum()))


def case(outputs, labels):
    data = plain_graph()
    data.y, module = labels(data.x), pyg.GraphSAGE(12, 8, 2, outputs).eval()
    test = data.test_mask
    return (
        {"dataset": data, "model": module, "device": "cpu"},
        data.y[test].numpy(),
        whole_graph_output(module, data)[test].numpy(),
    )


@pytest.mark.parametrize("more", [{}, pytest.param({"workers": 2}, marks=pytest.mark.slow)])
def test_a_regression_is_run_scored_again_verified_and_reported(more):
    mine, truth, outputs = case(3, lambda x: -x[:, :3].abs())
    score = rgat_bench.run(**mine, **more, accuracy=True).accuracy_results
    assert score.mae == pytest.approx(np.abs(outputs - truth).mean(), rel=1e-5)
    assert score.accuracy is None
    assert json.loads(Path("output/results.json").read_text())["responses"] == "float32"
    assert rgat_bench.accuracy("output/mlperf_log_accuracy.json", dataset=mine["dataset"]) == score
    assert (
        f"mae={score.mae:.6g}" in rgat_bench.report(paths="output").with_suffix(".md").read_text()
    )
    if not more:
        assert "100.0% of its values agree" in rgat_bench.verify(**mine).headline()


@pytest.mark.parametrize("outputs", [1, 2])
def test_one_logit_or_two_classes_get_rankings_beside_accuracy(outputs):
    mine, truth, logits = case(outputs, lambda x: (x[:, 0] > 0).long())
    margins = logits[:, 0] if outputs == 1 else logits[:, 1] - logits[:, 0]
    score = rgat_bench.run(**mine, accuracy=True).accuracy_results
    assert score.good == ((margins > 0) == truth).sum()
    assert score.roc_auc == pytest.approx(pairwise_auc(truth, margins))
    assert score.average_precision == pytest.approx(mean_precision(truth, margins))


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [(1, torch.nn.Sigmoid()), (3, torch.nn.Sigmoid()), (2, torch.nn.Softmax(1)), (2, None)],
    ids=["one probability", "three labels", "two classes", "two logits"],
)
@pytest.mark.slow
def test_the_scores_are_scikit_learns(outputs, ending):
    metrics = pytest.importorskip("sklearn.metrics")
    mine, truth, _ = case(outputs, lambda x: (x[:, : 3 if outputs == 3 else 1] > 0).long())
    data, module = mine["dataset"], Around(mine["model"], after=ending)
    given = whole_graph_output(module, data)[data.test_mask]
    given = (given if ending else given.softmax(1))[:, 1 if outputs == 2 else 0 :].numpy()
    score = rgat_bench.run(**mine | {"model": module}, accuracy=True).accuracy_results
    assert score.accuracy == pytest.approx(metrics.accuracy_score(truth, given > 0.5))
    assert score.roc_auc == pytest.approx(metrics.roc_auc_score(truth, given))
    assert score.average_precision == pytest.approx(metrics.average_precision_score(truth, given))
    if outputs != 2:
        average = "micro" if outputs == 3 else "binary"
        assert score.f1 == pytest.approx(metrics.f1_score(truth, given > 0.5, average=average))


def test_probabilities_of_several_classes_are_ranked_as_they_are():
    metrics = pytest.importorskip("sklearn.metrics")
    mine, truth, logits = case(3, lambda x: x[:, :3].argmax(1))
    mine["model"] = Around(mine["model"], after=torch.nn.Softmax(1))
    score = rgat_bench.run(**mine, accuracy=True, metric="roc-auc").accuracy_results
    expected = metrics.roc_auc_score(truth, torch.tensor(logits).softmax(1), multi_class="ovr")
    assert score.roc_auc == pytest.approx(expected)


def test_one_hot_labels_are_scored_by_the_largest_output():
    mine, truth, logits = case(3, lambda x: torch.eye(3)[x[:, :3].argmax(1)])
    score = rgat_bench.run(**mine, accuracy=True).accuracy_results
    assert score.good == (logits.argmax(1) == truth.argmax(1)).sum()


@pytest.mark.parametrize("unknown", [2, -1])
def test_a_label_for_unknown_outside_the_samples_does_not_choose_the_task(unknown):
    mine, truth, logits = case(1, lambda x: (x[:, 0] > 0).long())
    mine["dataset"].y[mine["dataset"].train_mask] = unknown
    score = rgat_bench.run(**mine, accuracy=True).accuracy_results
    assert (score.mae, score.roc_auc) == (None, pytest.approx(pairwise_auc(truth, logits[:, 0])))


class GivesClasses(rgat_bench.Backend):
    def __init__(self, workload):
        pass

    def predict(self, seeds):
        return seeds % 2


def test_a_backend_that_gives_only_classes_still_gets_its_accuracy():
    mine, truth, _ = case(2, lambda x: (x[:, 0] > 0).long())
    result = rgat_bench.run(**mine, backend=GivesClasses, accuracy=True)
    assert result.accuracy_results.good == (np.arange(2, 150, 3) % 2 == truth).sum()
    assert (result.responses, result.accuracy_results.roc_auc) == ("classes", None)
    with pytest.raises(RunError, match="only classes, and roc-auc needs its outputs"):
        rgat_bench.run(**mine, backend=GivesClasses, accuracy=True, metric="roc-auc")


@pytest.mark.slow
@pytest.mark.parametrize("draws", ["fixed", "fresh"])
def test_test01_compares_outputs_or_else_their_scores(draws):
    mine, _, _ = case(3, lambda x: x[:, :3] + 50)
    options = {
        "fanouts": [2, 2],
        "sampling": "disjoint",
        "draws": draws,
        "scenario": "SingleStream",
        "count": 200,
    }
    checks = rgat_bench.compliance(**mine, **options, tests=["TEST01"])
    (check,) = (each for each in checks if each.name == "TEST01 accuracy")
    assert check.passed
    assert ("fallback applies: mae" if draws == "fresh" else "are the same") in check.detail
