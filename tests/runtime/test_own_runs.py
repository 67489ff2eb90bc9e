"""Every command that makes or reads a run takes a user's graph and module, and names them truly."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import rgat_bench
from rgat_bench import InputError, run
from tests import users
from tests.support import PROGRAM, ROOT
from tests.users import plain_graph, typed_graph, whole_graph_output

IDS = torch.arange(10, 110)


@pytest.fixture
def mine():
    data = typed_graph()
    return {"dataset": data, "model": users.typed_sage(data), "nodes": IDS, "device": "cpu"}


def right_in_plain_pyg(module, data, nodes=IDS):
    return int((whole_graph_output(module, data).argmax(1) == data.node_stores[0].y)[nodes].sum())


def answers(folder="output"):
    entries = json.loads(Path(folder, "mlperf_log_accuracy.json").read_text())
    return [bytes.fromhex(e["data"])[0] for e in sorted(entries, key=lambda e: e["qsl_idx"])]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "pyg"},
        pytest.param({"workers": 2}, marks=pytest.mark.slow),
        pytest.param({"ray_address": "local"}, marks=pytest.mark.slow),
        pytest.param(
            {"ray_address": "local", "workers": 2, "shard_features": True}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_loadgen_gets_plain_pygs_answers(mine, options):
    result = run(**mine, **options, accuracy=True, max_batchsize=16)
    module, data = mine["model"], mine["dataset"]
    assert result.runtime == options.get("backend", "fused")
    assert answers() == whole_graph_output(module, data).argmax(1)[IDS].tolist()
    assert result.accuracy_results.good == right_in_plain_pyg(module, data)


def test_the_records_name_what_ran(mine):
    result = run(**mine, fanouts=[3, 2], scenario="Server", qps=500, max_latency=1, time=0.3)
    saved = json.loads(Path("output/results.json").read_text())
    assert (saved["args"]["dataset"], saved["args"]["model_name"]) == ("HeteroData", "GraphModule")
    assert (saved["graph"]["nodes"], saved["graph"]["edges"]) == (199, mine["dataset"].num_edges)
    assert saved["model"]["convolutions"] == ["SAGEConv"]
    assert "the model is not R-GAT" in result.not_submittable
    assert result.work.caution is None
    assert len(repr(result)) < 80

    mine["dataset"]["item"].x[0, 0] += 1
    run(**mine, count=64, output="changed")
    page = rgat_bench.report("output", "changed").with_suffix(".md").read_text()
    assert result.graph.digest[:12] in page
    assert "GraphModule of SAGEConv" in page
    assert "not comparable" in page


def test_a_log_is_scored_only_against_the_samples_of_its_run(mine):
    score, log = run(**mine, accuracy=True).accuracy_results, "output/mlperf_log_accuracy.json"
    assert rgat_bench.accuracy(log, dataset=mine["dataset"], nodes=IDS) == score
    with pytest.raises(InputError, match="answers other samples; give the `node_type` and `nodes`"):
        rgat_bench.accuracy(log, dataset=mine["dataset"], nodes="all")


def test_without_labels_only_an_accuracy_run_is_refused():
    data = plain_graph()
    unlabelled = {"dataset": Data(data.x, data.edge_index), "model": pyg.EdgeCNN(12, 8, 2)}
    result = run(**unlabelled, count=300)
    assert (result.runtime, result.sample_count, result.work.operations) == ("pyg", 150, None)
    with pytest.raises(InputError, match="an accuracy run needs labels"):
        run(**unlabelled, accuracy=True)
    with pytest.raises(InputError, match="the labels reach 4, and there are 3 outputs"):
        run(dataset=data, model=pyg.GCN(12, 3, 1), accuracy=True)
    assert Path("output/results.json").exists()


def test_a_module_runs_on_igbh(small):
    dataset = rgat_bench.IGBH(small["dataset_path"], self_loops=False)
    x = {name: table.rows for name, table in dataset.features.items()}
    edges = {tuple(r): torch.tensor(a.edge_index()) for r, a in dataset.graph.adjacency.items()}
    module = pyg.to_hetero(pyg.GraphSAGE(32, 8, 2, 19), (list(x), list(edges))).eval()
    result = run(small["dataset_path"], model=module, accuracy=True, device="cpu")
    assert answers() == module(x, edges)["paper"].argmax(1)[dataset.task.query_nodes].tolist()
    assert result.args["num_classes"] == 19


@pytest.mark.slow
def test_bench_and_tune_take_objects(mine):
    table = rgat_bench.bench(**mine, batch_sizes=[32], repeats=1, time=0.1)
    assert [row.backend for row in table.rows] == ["fused", "pyg"]
    assert "GraphModule of SAGEConv" in rgat_bench.report("output/bench").read_text()
    tuned = rgat_bench.tune(**mine, budget=4)
    assert len(repr(table)) < 100 > len(repr(tuned))
    with pytest.raises(InputError, match="given as dataset; pass it again"):
        run(tuned="output/tuned")
    result = run(**mine, tuned="output/tuned", count=64)
    assert result.args["max_batchsize"] == tuned.options["max_batchsize"]
    assert result.args["user_conf"] == "output/tuned/user.conf"


@pytest.mark.slow
def test_compliance_takes_objects_and_submit_does_not(mine):
    checks = rgat_bench.compliance(**mine, tests="TEST01", count=4000)
    assert {check.name: check.passed for check in checks}["TEST01 accuracy"]
    with pytest.raises(InputError, match="`dataset` cannot be an object"):
        rgat_bench.submit(**mine, submitter="Acme", division="open")


@pytest.mark.slow
def test_the_command_line_takes_a_factory_and_its_state_dict():
    Path("mine.py").write_text("from tests.users import sage as make")
    data, module = plain_graph(), users.sage()
    torch.save(module.state_dict(), "state.pt")
    flags = ["--dataset-path", users.write_graphbolt(data, "csv"), "--model-name", "mine:make"]
    flags += ["--model-path", "state.pt", "--fanouts", "-1,-1", "--accuracy"]
    done = subprocess.run([*PROGRAM, *flags], capture_output=True, text=True, check=True)
    assert f"good={right_in_plain_pyg(module, data, data.test_mask)}, total=50" in done.stdout
    assert "mine:make Offline" in done.stdout
    assert "graphbolt at graphbolt" in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a checkpoint with `model_path`"),
        ({"model_path": "wide.pt"}, "wide.pt is not a state dict of this model: size mismatch"),
        ({"model_name": "tests.users:none", "random_weights": True}, "cannot load model"),
        ({"model_name": "sge"}, "give rgat, gcn, sage or module:factory"),
        ({"model": users.sage()}, "give `model` or `model_name`, not both"),
    ],
)
def test_a_faulty_factory_is_refused(options, message):
    torch.save(users.sage(13).state_dict(), "wide.pt")
    with pytest.raises(InputError, match=message):
        rgat_bench.Predictor(
            **{"dataset": plain_graph(), "model_name": "tests.users:sage"} | options
        )


SCRIPT = f"""
import sys
sys.path.append({str(ROOT)!r})
import torch, rgat_bench
from torch_geometric import nn
from tests.users import plain_graph, whole_graph_output

class Difference(nn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)
    def message(self, x_i, x_j):
        return x_j - x_i

class Threes(rgat_bench.Backend):
    def __init__(self, workload):
        pass
    def predict(self, seeds):
        return 0 * seeds + 3

if __name__ == "__main__":
    data = plain_graph()
    model = nn.Sequential("x, e", [(Difference(), "x, e -> x"), lambda x: x[:, :5]])
    result = rgat_bench.run(dataset=data, model=model, nodes="all", accuracy=True)
    classes = whole_graph_output(model, data).argmax(1)
    assert result.accuracy_results.good == (classes == data.y).sum()
    result = rgat_bench.run(dataset=data, model=model, nodes="all", accuracy=True, backend=Threes)
    assert (result.runtime, result.accuracy_results.good) == ("Threes", (data.y == 3).sum())
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", [["script.py"], ["-c", SCRIPT]], ids=["script", "no file"])
def test_classes_of_a_script_or_notebook_reach_the_runs_process(source):
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, *source], check=True)


def test_a_script_that_imports_itself_into_its_run_does_not_start_runs_for_ever():
    call = "rgat_bench.run(backend='looping:make', count=8)"
    Path("looping.py").write_text(f"import rgat_bench\n{call}")
    with pytest.raises(InputError, match="starts a run itself"):
        run(backend="looping:make", count=8)


@pytest.mark.slow
def test_args_repeat_a_run_whose_objects_are_passed_again(mine):
    first = run(**mine, count=32)
    assert run(**first.args | mine).args == first.args


def test_under_loadgen_each_batch_runs_on_the_whole_graph():
    class Counting(pyg.GraphSAGE):
        def forward(self, x, edge_index):
            with Path("sizes.txt").open("a") as sizes:
                print(x.shape[0], file=sizes)
            return super().forward(x, edge_index)

    data, module = plain_graph(), Counting(12, 8, 2, 5, norm="layer_norm").eval()
    mine, passes = {"dataset": data, "model": module, "nodes": "all", "max_batchsize": 10}, []
    expected = whole_graph_output(module, data).argmax(1).tolist()
    for count in (50, 150):
        Path("sizes.txt").unlink()
        result = run(**mine, accuracy=True, count=count, device="cpu")
        passes.append(Path("sizes.txt").read_text().split().count("150"))
    assert answers() == expected
    assert passes[1] - passes[0] >= 10
    saved = json.loads(Path("output/results.json").read_text())
    assert (saved["plan"], result.args["fanouts"]) == ("whole graph", [-1])
    assert saved["plan_reason"].startswith("norms.0 (LayerNorm)")
