"""LoadGen measures our server with the user's ids, with times, and with a file of real requests."""

import json
import os
from pathlib import Path

import pytest
import torch

import rgat_bench
from rgat_bench import InputError, RunError
from rgat_bench.cli.text import summarise
from tests.links.models import ITEMS, RATES, USERS, Recommender, shop
from tests.serving.servers import asking, serving, tensor
from tests.times.graphs import NODES, case, own_answers, times
from tests.users import plain_graph, sage

pytest.importorskip("prometheus_client")


@pytest.fixture(scope="module")
def server():
    with serving(dataset=plain_graph(), model=sage()) as started:
        yield started


def replaying(server, *bodies):
    Path("requests.jsonl").write_text("\n".join(json.dumps(b) if b else "" for b in bodies))
    return {"url": server.url, "requests": "requests.jsonl"}


def with_new_node():
    rows = tensor("new_nodes", [0.5] * 12, "FP32", [1, 12])
    edges = tensor("new_edges", [3, 150], shape=[2, 1])
    return {"inputs": [tensor("ids", [150, 1, 2]), rows, edges]}


@pytest.mark.slow
def test_a_files_requests_are_replayed_without_a_graph(server):
    options = replaying(server, with_new_node(), None, with_new_node())
    counters = 'requests_total{status="200"}', "ids_total"
    server.ask(body=asking(0))
    before = [server.metric(name) for name in counters]
    result = rgat_bench.run(**options, backend="http", count=300)
    requests, ids = (server.metric(n) - old for n, old in zip(counters, before, strict=True))
    assert ids == 3 * requests >= 900
    assert (result.valid, result.demo, result.graph, result.sample_count) == (True, False, None, 2)
    assert "the requests of requests.jsonl" in summarise(result)
    assert "the requests of" in rgat_bench.report("output").with_suffix(".md").read_text()

    replaying(server, asking(1), asking(2))
    again = rgat_bench.run(**options, backend="http", count=10)
    assert again.differs_in(result) == ["requests"]


@pytest.mark.slow
def test_a_files_requests_have_a_load_curve(server):
    options = replaying(server, with_new_node())
    result = rgat_bench.bench(**options, backends="http", scenario="Server", qps=[50], time=0.3)
    assert result.curves[0].points[0].queries
    assert (result.graph, result.cautions) == (None, [])


@pytest.mark.slow
def test_a_refused_request_ends_the_run_with_its_line(server):
    options = replaying(server, asking(1), None, asking(999))
    with pytest.raises(RunError, match=r"requests.jsonl, line 3: .* with 400: .*outside 0 to 149"):
        rgat_bench.run(**options, backend="http", scenario="Server", qps=100, count=100)
    assert not Path("output/results.json").exists()


@pytest.mark.slow
def test_what_a_file_of_requests_cannot_do_is_refused(server):
    options = replaying(server, asking(1)) | {"backend": "http"}
    Path("scoring.conf").write_text("*.*.mode = 1")
    for more, message in (
        ({"accuracy": True}, "cannot be scored"),
        ({"audit_conf": "scoring.conf"}, "a conf file asks for an accuracy run"),
        ({"dataset": plain_graph()}, "`dataset` does not apply to `requests`"),
        ({"max_batchsize": 8}, "batch size must be 1"),
        ({"requests": "absent.jsonl"}, "cannot read absent.jsonl"),
        ({"requests": os.devnull}, "has no requests"),
    ):
        with pytest.raises(InputError, match=message):
            rgat_bench.run(**options | more)
    with pytest.raises(InputError, match="can only be timed"):
        rgat_bench.verify(**options, dataset=plain_graph(), model=sage())


@pytest.mark.slow
def test_a_server_on_numbers_is_not_sent_ids_that_look_like_numbers(server):
    data = plain_graph()
    data.key = torch.randperm(150)
    with pytest.raises(InputError, match="serve it with `id_attribute` too"):
        rgat_bench.run(dataset=data, id_attribute="key", backend="http", url=server.url)


@pytest.mark.slow
def test_a_tables_own_ids_and_times_reach_the_server():
    data, module = case("gcn", "edges")
    data.key = torch.randperm(NODES)
    ids = torch.randint(NODES, (60,))
    when = times(60)
    classes = own_answers(module, data, ids, when).argmax(1)
    assert (classes != own_answers(module, data, ids, when + 10**6).argmax(1)).any()
    table = {"id": data.key[ids], "time": when, "label": classes}
    mine = {"dataset": data, "id_attribute": "key", "time_attribute": "when"}
    with serving(**mine, model=module) as server:
        mine |= {"backend": "http", "url": server.url, "host_header": "localhost"}
        result = rgat_bench.run(**mine, nodes=table, accuracy=True, max_batchsize=7)
        assert result.accuracy_results.good == 60
        assert rgat_bench.verify(**mine, model=module).passed
        with pytest.raises(InputError, match="the samples have times"):
            rgat_bench.run(**mine | {"time_attribute": None}, nodes=table)


@pytest.mark.slow
def test_links_are_scored_under_the_users_ids():
    data = shop()
    data["user"].key = torch.randperm(USERS)
    data["item"].key = [f"é{n}" for n in range(ITEMS)]
    model = Recommender()
    few = {"recommend": 5, "candidates": data["item"].key[2:6]}  # some places stay empty
    with serving(dataset=data, model=model, id_attribute="key") as server:
        for task in ({"link": RATES}, few):
            same = {"dataset": data, "id_attribute": "key", "accuracy": True, **task}
            theirs = rgat_bench.run(**same, backend="http", url=server.url)
            ours = rgat_bench.run(**same, model=model, device="cpu")
            assert theirs.accuracy_results == ours.accuracy_results
