"""Times come in through tables, the endpoint and LoadGen, and stores and workers carry them."""

from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

import rgat_bench
from rgat_bench import InputError, Predictor
from rgat_bench.backends.pyg.backend import PygBackend
from rgat_bench.datasets.node_tables import read_nodes
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.datasets.pyg import PygObject
from rgat_bench.datasets.registry import TimeSettings
from rgat_bench.datasets.selection import Selection
from rgat_bench.graph.prepared_dataset import Preparation
from tests.serving.servers import INFER, asking, outputs, serving, tensor
from tests.times.graphs import BUYS, NODES, assert_close, case, one_type, own_answers, times

DAY, FIRST_DAY = 86_400, 19_723  # 2024-01-01


def dated(name="gcn", on="edges"):
    """The graph's times are seconds since 1970."""
    data, module = case(name, on)
    data.when = DAY * (FIRST_DAY + data.when)
    ids, days = torch.randint(NODES, (50,)), times(50)
    dates = pandas.to_datetime(FIRST_DAY + days.numpy(), unit="D")
    table = pandas.DataFrame({"date": dates, "node_id": ids, "churn": torch.randint(3, (50,))})
    mine = {"dataset": data, "model": module, "time_attribute": "when", "device": "cpu"}
    return mine, table, own_answers(module, data, ids, DAY * (FIRST_DAY + days))


def table_in(text):
    Path("nodes.csv").write_text(text, encoding="utf-8", newline="")
    dataset = PygObject(one_type("edges"), "the graph", Preparation(), Selection())
    settings = TimeSettings.of({"time_attribute": "when"})
    return read_nodes(Path("nodes.csv"), "node", OwnIds(dataset, None, []), settings)


@pytest.mark.parametrize(
    "text",
    [
        "id,time,label\n3,2024-01-02,1\n7,2024-01-03T10:00,0\n",
        "3,2024-01-02,1\n7,2024-01-03 10:00,0",
        "\ufeffChurn;Date;Customer ID\r\n1;2024-01-02;3\r\n\r\n"
        '0; 2024-01-03T12:00+02:00;"7"\r\n;;\r\n',
        ",timestamp,node,y\n0,2024-01-02 00:00:00,3,1\n1,2024-01-03 10:00:00,7,0\n",
    ],
    ids=["clean", "no header", "a spreadsheet's", "pandas'"],
)
def test_a_table_as_people_save_it_is_read_like_a_clean_one(text):
    table = table_in(text)
    assert table.ids.tolist() == [3, 7]
    assert (table.times == np.array(["2024-01-02", "2024-01-03T10"], "datetime64")).all()
    assert [list(map(int, labels)) for labels in table.label_columns.values()] == [[1, 0]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,time\n3,2024-01-02\n7,02/01/2024\n", "in row 2: it has the time '02/01/2024'"),
        ("id,time\n3,5\n7,\n", "in row 2: it has the time ''"),
        ("id,time\n3,5\n700,5\n", "in row 2: there is no node 700"),
        ("id,start_date,end_date\n3,5,6\n", "start_date or end_date; call that column time"),
        ("id,moment\n3,5\n", "no column called time"),
        ("a,b,time\n3,4,5\n", "call that one id"),
        ("id,time\n", "no rows"),
    ],
)
def test_an_ambiguous_or_bad_table_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        table_in(text)


@pytest.mark.parametrize(
    ("suffix", "workers"), [("parquet", None), pytest.param("csv", 2, marks=pytest.mark.slow)]
)
def test_predict_writes_the_time_beside_the_id(suffix, workers):
    mine, table, expected = dated()
    getattr(table, f"to_{suffix}")(f"nodes.{suffix}")
    file = rgat_bench.predict(
        **mine, nodes=f"nodes.{suffix}", workers=workers, output="out.parquet"
    )
    written = pandas.read_parquet(file)
    assert list(written)[:2] == ["id", "time"]
    assert (pandas.to_datetime(written["time"]) == table["date"]).all()
    assert_close(torch.tensor(np.stack(written["output"])), expected)


def test_milliseconds_are_not_taken_for_the_graphs_seconds():
    mine, _, _ = dated()
    with Predictor(**mine) as predictor:
        with pytest.raises(InputError, match=r"seems to count ms .* counts s; give s, or dates"):
            predictor.predict([3], time=1000 * DAY * FIRST_DAY)
        assert_close(predictor.predict([3], time=np.inf), predictor.predict([3]))


def test_loadgens_samples_are_the_tables_rows():
    mine, table, expected = dated()
    table.to_parquet("nodes.parquet")
    score = rgat_bench.run(**mine, nodes="nodes.parquet", accuracy=True).accuracy_results
    assert (score.good, score.total) == ((expected.argmax(1).numpy() == table["churn"]).sum(), 50)
    log = "output/mlperf_log_accuracy.json"
    assert rgat_bench.accuracy(log, dataset=mine["dataset"], nodes="nodes.parquet") == score
    untimed = mine | {"time_attribute": None, "ignore_edge_attributes": True}
    with pytest.raises(InputError, match="the samples have times"):
        rgat_bench.run(**untimed, nodes="nodes.parquet")


@pytest.mark.slow
@pytest.mark.parametrize("fanouts", [None, [3, 2]])
def test_a_timed_run_counts_only_the_edges_of_its_samples_times(fanouts):
    mine, table, _ = dated()
    timed, untimed = (
        rgat_bench.run(**mine, nodes=nodes, fanouts=fanouts, count=200, max_batchsize=1, trace=True)
        for nodes in (table, table[["node_id"]])
    )
    assert 0 < timed.work.edges < 0.9 * untimed.work.edges


def test_the_endpoint_takes_numbers_or_dates():
    mine, table, expected = dated()
    ids = asking(*table["node_id"])["inputs"]
    seconds = table["date"].astype("datetime64[s]").astype(int).tolist()
    with serving(**mine) as server:
        for time in (
            tensor("time", seconds),
            tensor("time", list(map(str, table["date"])), "BYTES"),
        ):
            assert_close(
                torch.tensor(outputs(server.ask(INFER, {"inputs": [*ids, time]}))).float(), expected
            )
        status, _, answer = server.ask(INFER, {"inputs": [*ids, tensor("time", [1, 2])]})
        assert (status, answer["error"]) == (400, "time must be one time, or 50 of them, not 2")


def test_a_store_keeps_the_order_that_decides_between_equal_times(monkeypatch, tmp_path):
    monkeypatch.setenv("RGAT_BENCH_SHM", str(tmp_path / "shm"))
    data, module = case("sage", "edges")
    data.when //= 10
    publish = {"dataset": data, "model_name": "tests.times.graphs:Centred"}
    rgat_bench.store("publish", "ordered", **publish, time_attribute="when")
    rgat_bench.store("publish", "plain", **publish)

    def answers(strategy, **source):
        mine = {"model": module, "fanouts": [2, 2], "time_attribute": "when", "device": "cpu"}
        with Predictor(**mine, **source, temporal_strategy=strategy) as predictor:
            return predictor.predict(time=2)

    assert_close(answers("last", store="ordered"), answers("last", dataset=data))
    assert_close(answers("uniform", store="plain"), answers("uniform", dataset=data))
    with pytest.raises(InputError, match="publish it with `time_attribute`"):
        answers("last", store="plain")


class LooksAhead(PygBackend):
    capabilities = rgat_bench.Capabilities(takes_times=True, operations=())

    def answer_batch(self, batch):
        return self.predict(batch.ids)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "on", "options"),
    [("gcn", "nodes", {}), ("centred", "nodes", {}), ("sage", "edges", {"fanouts": [3, 2]})],
)
def test_verify_checks_against_the_graph_as_it_stood(name, on, options):
    mine, table, _ = dated(name, on)
    assert rgat_bench.verify(**mine, **options, nodes=table).passed
    if name == "sage":
        assert not rgat_bench.verify(**mine, backend=f"{__name__}:LooksAhead").passed


@pytest.mark.slow
def test_links_take_times_in_files_and_under_loadgen():
    data, module = case("typed", "edges")
    pairs, at = torch.randint(NODES, (2, 30)), times(30)
    data[BUYS].update(
        {"edge_label_index": pairs, "edge_label_time": at, "edge_label": torch.rand(30)}
    )
    mine = {
        "dataset": data,
        "model": module,
        "decoder": "dot",
        "time_attribute": "when",
        "device": "cpu",
    }
    with Predictor(**mine) as predictor:
        scores, (_, best) = (
            predictor.score(pairs, time=at),
            predictor.recommend(pairs[0], 3, time=at),
        )
    table = pandas.DataFrame({"user": pairs[0], "item": pairs[1], "time": at})
    table.to_csv("pairs.csv", index=False)
    for asked, expected in [
        ({"pairs": "pairs.csv"}, scores),
        ({"nodes": "pairs.csv", "recommend": 3}, best),
    ]:
        written = pandas.read_parquet(rgat_bench.predict(**mine, **asked, output="out.parquet"))
        assert_close(torch.tensor(written["score"]), expected.ravel())
        assert written["time"].tolist() == at.repeat_interleave(expected[0].numel()).tolist()
    error = (scores - data[BUYS].edge_label).abs().mean().item()
    assert rgat_bench.run(**mine, accuracy=True).accuracy_results.mae == pytest.approx(
        error, abs=1e-5
    )
    assert rgat_bench.verify(**mine).passed
