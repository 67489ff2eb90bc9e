"""LoadGen's samples may be pairs or sources, and every command that reads a run follows."""

import json
from pathlib import Path

import pytest
import torch
from torch_geometric import metrics
from torch_geometric import nn as pyg
from torch_geometric.datasets import Planetoid
from torch_geometric.transforms import RandomLinkSplit

import rgat_bench
from rgat_bench import InputError, run
from rgat_bench.cli.main import main
from tests.links.models import (
    DECODERS,
    RATES,
    WIDTH,
    OnOneType,
    Recommender,
    allowed_scores,
    citations,
    dot,
    own_scores,
    shop,
)

sklearn = pytest.importorskip("sklearn.metrics")
WORKERS = [None, pytest.param(2, marks=pytest.mark.slow)]


def gae():
    return pyg.GAE(pyg.GCN(6, WIDTH, 2))


@pytest.mark.parametrize("workers", WORKERS)
def test_labelled_pairs_get_scikit_learns_scores(workers):
    data, model = shop(), Recommender(DECODERS["perceptron"])
    result = run(
        dataset=data, model=model, device="cpu", accuracy=True, max_batchsize=32, workers=workers
    )
    given = data[RATES].edge_label, own_scores(model, data, data[RATES].edge_label_index)
    score = result.accuracy_results
    assert (result.runtime, result.args["link"], score.total) == ("fused", list(RATES), 120)
    assert score.roc_auc == pytest.approx(sklearn.roc_auc_score(*given), abs=1e-3)
    assert score.average_precision == pytest.approx(
        sklearn.average_precision_score(*given), abs=1e-3
    )
    assert rgat_bench.accuracy("output/mlperf_log_accuracy.json", dataset=data) == score


def test_ratings_get_their_mean_errors_from_a_module_that_cannot_be_split():
    data, model = citations(), OnOneType(lambda z, p, _: (z @ z.T)[p[0], p[1]])
    data.edge_label = torch.randint(1, 6, data.edge_label.shape)
    result = run(dataset=data, model=model, device="cpu", accuracy=True, max_batchsize=32)
    errors = own_scores(model, data, data.edge_label_index) - data.edge_label
    assert result.plan == "whole graph"
    assert result.accuracy_results.mae == pytest.approx(float(errors.abs().mean()), rel=1e-4)
    assert result.accuracy_results.rmse == pytest.approx(
        float(errors.square().mean().sqrt()), rel=1e-4
    )


@pytest.mark.parametrize("workers", WORKERS)
def test_recommendations_get_pygs_recall_ndcg_and_mrr(workers):
    data, model = shop(), Recommender()
    store = data[RATES]
    store.edge_label_index[:, 0], store.edge_label[:2] = store.edge_label_index[:, 1], 1
    result = run(
        dataset=data, model=model, device="cpu", accuracy=True, recommend=30, workers=workers
    )
    held_out = store.edge_label_index[:, store.edge_label > 0]
    score = result.accuracy_results
    for name, kind in {"recall": "Recall", "ndcg": "NDCG", "mrr": "MRR"}.items():
        metric = getattr(metrics, f"LinkPred{kind}")(30)
        metric.update(allowed_scores(model, data).topk(30).indices, held_out)
        assert getattr(score, name) == pytest.approx(float(metric.compute()), abs=1e-6)
    assert score.recall > 0
    assert score.total == len(held_out[0].unique())
    assert result.departures == ["the candidates' embeddings were computed before the run"]
    Path("output/results.json").unlink()
    assert (
        rgat_bench.accuracy("output/mlperf_log_accuracy.json", dataset=data, recommend=30) == score
    )


@pytest.mark.slow
def test_a_commands_task_is_links_only_if_something_says_so(capsys):
    data, model = citations(), gae()
    torch.save(data, "graph.pt")
    torch.save(model.state_dict(), "state.pt")
    mine = "--dataset-path graph.pt --model-name tests.links.test_runs:gae --model-path state.pt"
    mine += " --device cpu --count 200"
    assert main(mine.split()) == 0
    assert "90 node samples" in capsys.readouterr().out
    assert main(["--link", *mine.split(), "--trace"]) == 0
    assert "110 pairs" in capsys.readouterr().out
    result = json.loads(Path("output/results.json").read_text())
    assert "decode" in result["stage_seconds"]
    assert run(**result["args"] | {"trace": False}).graph.sample_name == "pairs"


def test_a_run_on_links_refuses_what_it_cannot_use():
    data = citations()
    mine = {"dataset": data, "model": OnOneType(dot), "device": "cpu", "count": 10}
    for options, cause in [
        ({"nodes": [1]}, "`nodes` does not apply"),
        ({"include_known": True}, "`recommend`"),
    ]:
        with pytest.raises(InputError, match=cause):
            run(**mine, **options)
    del data.edge_label
    with pytest.raises(InputError, match="needs labels"):
        run(**mine, accuracy=True)
    del data.edge_label_index
    with pytest.raises(InputError, match="no pairs to score"):
        run(**mine)


@pytest.mark.slow
@pytest.mark.parametrize("task", [{}, {"recommend": 5}, {"fanouts": [2, 2]}], ids=str)
def test_verify_bench_compliance_and_the_report_follow(task):
    mine = {"dataset": shop(), "model": Recommender(), "device": "cpu", **task}
    verified = rgat_bench.verify(**mine)
    names = {case.name for case in verified.cases}
    assert verified.passed
    assert {"user: hubs", "item: hubs"} <= names
    assert bool(names & {"pairs", "recommendations"}) == ("fanouts" not in task)
    rgat_bench.bench(**mine, backends=["fused", "pyg"], batch_sizes=[8], time=0.2, repeats=1)
    checks = {
        check.name: check for check in rgat_bench.compliance(**mine, count=500, tests=["TEST01"])
    }
    assert checks["TEST01 accuracy"].passed
    for scenario in ("SingleStream", "Offline"):
        assert run(**mine, scenario=scenario, count=300, output=scenario).work.operations
    score = run(**mine, accuracy=True, output="scored").accuracy_results
    page = rgat_bench.report(["scored", "Offline"], output="page.html").read_text()
    assert score.line in page


@pytest.mark.slow
def test_verify_finds_a_decoder_that_is_ranked_wrongly():
    mine = {"dataset": shop(), "model": Recommender(), "device": "cpu"}
    assert (
        not rgat_bench.verify(**mine, backend="tests.links.test_runs:Doubled", recommend=3)
        .cases[-1]
        .passed
    )


class Doubled(rgat_bench.Backend):
    def __init__(self, workload):
        from tests.plugins import Plain

        self._plain = Plain(workload)

    def predict(self, seeds):
        return 2 * self._plain.predict(seeds)


@pytest.mark.slow
def test_a_gae_on_cora_gets_pygs_own_auc(shared):
    Path("Cora").mkdir()
    Path("Cora/raw").symlink_to(shared / "data/planetoid/Cora/raw")
    torch.manual_seed(0)
    split = RandomLinkSplit(is_undirected=True, split_labels=True, add_negative_train_samples=False)
    train, _, test = split(Planetoid(".", "Cora")[0])
    model = pyg.GAE(pyg.GCN(train.num_features, 32, 2, 16))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        optimiser.zero_grad()
        model.recon_loss(
            model.encode(train.x, train.edge_index), train.pos_edge_label_index
        ).backward()
        optimiser.step()
    z = model.eval().encode(test.x, test.edge_index)
    theirs = model.test(z, test.pos_edge_label_index, test.neg_edge_label_index)
    result = run(dataset=test, model=model, link=True, accuracy=True, device="cpu")
    assert result.runtime == "fused"
    assert theirs[0] > 0.85
    score = result.accuracy_results
    assert (score.roc_auc, score.average_precision) == pytest.approx(theirs, abs=1e-4)
