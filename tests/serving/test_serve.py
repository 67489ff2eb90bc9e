"""The server speaks the protocol, refuses what is bad or too much, and can be measured."""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import rgat_bench
from rgat_bench import InputError, RunError
from rgat_bench.cli.main import main
from rgat_bench.endpoints import protocol
from tests.plugins import Plain
from tests.serving.servers import INFER, asking, outputs, serving, tensor
from tests.support import wait_until
from tests.users import (
    RELATIONS,
    plain_graph,
    sage,
    typed_graph,
    typed_sage,
    whole_graph_output,
    write_graphbolt,
)

pytest.importorskip("prometheus_client")
TOKEN = {"RGAT_BENCH_TOKEN": "secret"}


@pytest.fixture(scope="module")
def mine():
    return {"dataset": plain_graph(), "model": sage()}


@pytest.fixture(scope="module")
def expected(mine):
    return whole_graph_output(mine["model"], mine["dataset"]).numpy()


@pytest.fixture(scope="module")
def server(mine):
    with serving(**mine, max_batchsize=64, max_ids=200, max_body=0.1) as started:
        yield started


def triton_answer(server, binary, **arrays):
    triton = pytest.importorskip("tritonclient.http")
    from tritonclient.utils import np_to_triton_dtype

    inputs = [triton.InferInput(n, a.shape, np_to_triton_dtype(a.dtype)) for n, a in arrays.items()]
    for each, array in zip(inputs, arrays.values(), strict=True):
        each.set_data_from_numpy(array, binary_data=binary)
    wanted = None if binary else [triton.InferRequestedOutput("output", binary_data=False)]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert all(
            [client.is_server_live(), client.is_server_ready(), client.is_model_ready("model")]
        )
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert set(arrays) <= {
            each["name"] for each in client.get_model_metadata("model")["inputs"]
        }
        result = client.infer("model", inputs, outputs=wanted, request_id="mine")
    assert result.get_response()["id"] == "mine"
    assert ("data" in result.get_response()["outputs"][0]) != binary
    return result.as_numpy("output")


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_gets_plain_pygs_answers(server, mine, expected, binary):
    assert_allclose(triton_answer(server, binary, ids=np.arange(150)), expected, atol=1e-5)
    rows, ends, data = (
        torch.randn(1, 12),
        torch.tensor([[0, 5, 150], [150, 150, 7]]),
        mine["dataset"],
    )
    larger = Data(torch.cat([data.x, rows]), torch.cat([data.edge_index, ends], 1))
    found = triton_answer(
        server, binary, ids=np.array([150, 7]), new_nodes=rows.numpy(), new_edges=ends.numpy()
    )
    assert_allclose(found, whole_graph_output(mine["model"], larger)[[150, 7]], atol=1e-5)


@pytest.mark.parametrize("are_integers", [False, True])
@pytest.mark.slow
def test_the_users_own_ids_name_old_and_new_nodes(are_integers):
    data = typed_graph()
    module, relation = typed_sage(data), next(r for r in RELATIONS if r[::2] == ("item", "user"))
    names = [1000 - n for n in range(120)] if are_integers else [f"é{n}" for n in range(120)]
    data["user"].key, larger, row = names, data.clone(), torch.randn(1, 12)
    larger["user"].x = torch.cat([data["user"].x, row])
    larger[relation].edge_index = torch.cat(
        [data[relation].edge_index, torch.tensor([[5], [120]])], 1
    )

    def texts(values):
        return np.array(values, str).astype(object)

    with pytest.raises(InputError, match="item have no attribute 'key'; name its own with item="):
        rgat_bench.serve(dataset=data, model=module, id_attribute="key", port=0, device="cpu")
    data["item"].code = torch.arange(data["item"].num_nodes).roll(1)  # item 5 has the id 4
    expected = whole_graph_output(module, larger).numpy()
    with serving(dataset=data, model=module, id_attribute="user=key,item=code,shop=") as server:
        new = {"new_nodes.user": row.numpy(), "new_ids.user": texts(["5"])}
        new[f"new_edges.{'__'.join(relation)}"] = texts([["4"], ["5"]])
        found = triton_answer(server, True, ids=texts(["5", names[3]]), **new)
        assert_allclose(found, expected[[120, 3]], atol=1e-5)
        by_integer = outputs(server.ask(body=asking(997 if are_integers else 3)))
        assert_allclose(by_integer, whole_graph_output(module, data)[[3]], atol=1e-5)
        status, _, body = server.ask(body={"inputs": [tensor("ids", ["5"], "BYTES")]})
        assert (status, body) == (400, {"error": "there is no user with the id '5'"})


class Shaped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GCNConv(12 + 6, 4)

    def forward(self, x, edge_index, edge_weight, patch):
        return self.conv(torch.cat([x, patch.flatten(1)], 1), edge_index, edge_weight)


def test_vectors_may_be_columns_and_an_attribute_may_have_three_dimensions():
    data, module = plain_graph(), Shaped()
    data.edge_weight, data.patch = torch.rand(data.num_edges), torch.randn(150, 2, 3)
    row, patch, weights = torch.randn(1, 12), torch.randn(1, 2, 3), torch.tensor([0.5, 2.0])
    edges = torch.tensor([[3, 4], [150, 150]])
    expected = module(
        torch.cat([data.x, row]),
        torch.cat([data.edge_index, edges], 1),
        torch.cat([data.edge_weight, weights]),
        torch.cat([data.patch, patch]),
    )
    inputs = [
        tensor("ids", [150, 3], shape=[2, 1]),
        tensor("new_nodes", row.tolist(), "FP32", [1, 12]),
        tensor("new_edges", edges.tolist(), shape=[2, 2]),
        tensor("new_attributes.edge_weight", weights.tolist(), "FP32", [2, 1]),
        tensor("new_attributes.patch", patch.tolist(), "FP32", [1, 2, 3]),
    ]
    of_clients = {"content_type": "np", "priority": 1}
    with serving(dataset=data, model=module) as server:
        found = outputs(server.ask(body={"inputs": inputs, "parameters": of_clients}))
    assert_allclose(found, expected[[150, 3]].detach(), atol=1e-5)


class Similarities(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = sage()

    def forward(self, x, edge_index):
        return (rows := self.body(x, edge_index)) @ rows.T


def test_the_metadata_gives_the_width_that_the_outputs_have_on_this_graph():
    with serving(dataset=plain_graph(), model=Similarities()) as server:
        assert server.ask("/v2/models/model")[2]["outputs"][0]["shape"] == [-1, 150]
        assert outputs(server.ask(body=asking(7))).shape == (1, 150)


@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        ({"body": asking(150)}, 400, "outside 0 to 149"),
        ({"body": asking(-1)}, 400, "outside 0 to 149"),
        ({"body": asking(1.5)}, 400, "datatype and shape"),
        ({"body": asking(True)}, 400, "datatype and shape"),
        ({"body": asking(2**70)}, 400, "the tensor 'ids'"),
        ({"body": "{"}, 400, "Invalid JSON"),
        ({"body": "[" * 50_000}, 400, "Invalid JSON"),
        ({"body": {"inputs": []}}, 400, "needs the input ids"),
        ({"body": {"inputs": [tensor("ids", [1], shape=[2])]}}, 400, "does not hold 1"),
        ({"body": {"inputs": [tensor("ids", [1]), tensor("file", [1])]}}, 400, "no input 'file'"),
        ({"body": asking(1) | {"outputs": [{"name": "y"}]}}, 400, "no output 'y'"),
        ({"body": asking(1), "headers": {protocol.JSON_LENGTH: "999"}}, 400, "within the body"),
        ({"body": asking(1), "headers": {"Content-Encoding": "gzip"}}, 400, "compressed"),
        ({"body": asking(1) | {"parameters": {"top_k": 3}}}, 400, "no parameter 'top_k'"),
        ({"body": asking(1) | {"top_k": 3}}, 400, "no field 'top_k'"),
        ({"body": asking(*[1] * 201)}, 413, "at most 200 ids"),
        ({"body": " " * 100_001}, 413, "at most 0.1 MB"),
        ({"body": iter([b" " * 60_000] * 2)}, 413, "at most 0.1 MB"),
        ({"body": asking(1), "path": "/v2/models/other/infer"}, 404, "the model is model"),
        ({"body": "{}", "path": "/v2/repository/models/model/load"}, 404, "there is no"),
        ({}, 405, "use POST"),
        ({"body": asking(1), "headers": {"Host": "localhost.example:80"}}, 403, "loopback"),
        ({"path": "/metrics", "headers": {"Host": "127.0.0.1.example"}}, 403, "loopback"),
    ],
)
def test_a_bad_request_gets_the_protocols_error(server, request_, status, message):
    found, _, body = server.ask(**request_)
    assert (found, list(body)) == (status, ["error"])
    assert message in body["error"]


def test_the_largest_requests_are_answered_beside_bad_ones_and_counted(server, expected):
    before = server.metric("ids_total") if server.ask(body=asking(0)) else 0
    bodies = [asking(999) if n % 4 == 0 else asking(n) for n in range(64)]
    with ThreadPoolExecutor(64) as pool:
        replies = list(pool.map(lambda body: server.ask(body=body), bodies))
    for number, reply in enumerate(replies):
        assert (
            reply[0] == 400
            if number % 4 == 0
            else np.allclose(outputs(reply), expected[number], atol=1e-5)
        )
    full = json.dumps(asking(*[1] * 200)).ljust(100_000)
    assert len(outputs(server.ask(body=full, headers={"Host": "[::1]:1"}))) == 200
    assert server.metric("ids_total") - before == 48 + 200
    assert outputs(server.ask(body=asking())).shape == (0, 5)


_VALUES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(0, 152)
    | st.floats()
    | st.text(max_size=3)
)
_JSON = st.recursive(
    _VALUES,
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=8,
)


@st.composite
def bodies(draw):
    """Starts from a valid request, so that a change reaches the checks behind the first."""
    inputs = [
        tensor("ids", [150, 3]),
        tensor("new_nodes", [0.5] * 12, "FP32", [1, 12]),
        tensor("new_edges", [[3], [150]], shape=[2, 1]),
    ]
    request, binary = {"inputs": inputs, "parameters": {}, "outputs": [{"name": "output"}]}, b""
    for _ in range(draw(st.integers(1, 3))):
        own = draw(st.sampled_from(inputs))
        match draw(st.integers(0, 5)):
            case 0:
                own[draw(st.sampled_from([*own, "parameters"]))] = draw(_JSON)
            case 1:
                own["datatype"] = draw(st.sampled_from(list(protocol.DATATYPES)))
            case 2:
                own["shape"] = draw(st.lists(st.sampled_from([0, 1, 2, 12, 2**31 - 1]), max_size=3))
                own["data"] = draw(st.sampled_from([own.get("data"), [], [1]]))
            case 3 if isinstance(own.get("data"), list) and own["data"]:
                own["data"][0] = draw(_VALUES)
            case 4:
                size = draw(st.sampled_from([0, 2, 12, 16, 24, 48]))
                own.pop("data", None)
                own["parameters"], binary = (
                    {"binary_data_size": size},
                    binary + draw(st.binary(min_size=size, max_size=size)),
                )
            case 5:
                request[draw(st.sampled_from(["id", "parameters", "outputs"]))] = draw(_JSON)
    text = json.dumps(request).encode()
    return text + binary, draw(st.sampled_from([str(len(text))] * 8 + ["0", "-1", "1e3", "\xb2"]))


def test_no_body_gives_a_500(server):
    statuses = set()

    @settings(max_examples=600)
    @given(bodies() | st.tuples(st.binary(), st.just("0")))
    def check(body):
        status, _, reply = server.ask(body=body[0], headers={protocol.JSON_LENGTH: body[1]})
        statuses.add(status)
        assert status == 200 or (status in (400, 413) and reply["error"])

    check()
    assert {200, 400} <= statuses


def test_another_address_needs_a_token_before_anything_is_opened(mine, monkeypatch):
    monkeypatch.delenv("RGAT_BENCH_TOKEN", raising=False)
    monkeypatch.setattr(socket, "socket", None)
    for host in ("0.0.0.0", ""):
        with pytest.raises(
            InputError, match="needs a bearer token in the variable RGAT_BENCH_TOKEN"
        ):
            rgat_bench.serve(**mine, host=host)


def test_a_port_that_is_taken_is_refused(server, mine):
    with pytest.raises(InputError, match=r"cannot listen on 127\.0\.0\.1"):
        rgat_bench.serve(**mine, port=server.port)


class Gated(Plain):
    """Answers node 1 only once a file exists, and fails on node 2."""

    def predict(self, seeds):
        wait_until(lambda: 1 not in seeds or Path("gate").exists())
        assert 2 not in seeds
        return super().predict(seeds)


def test_limits_refuse_the_excess_and_sigterm_finishes_what_is_in_flight(mine, expected):
    limits = {"max_queue": 3, "max_connections": 8, "idle_timeout": 1.0}
    with serving(TOKEN, **mine, **limits, backend=Gated) as server, ThreadPoolExecutor(3) as pool:
        allowed = {"Authorization": "Bearer secret"}

        def ask(node):
            return server.ask(body=asking(node), headers=allowed)

        for wrong in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Basic secret"}):
            assert (
                server.ask(body=asking(0), headers=wrong)[0]
                == server.ask("/metrics", headers=wrong)[0]
                == 401
            )
        assert server.ask("/v2/health/ready")[0] == 200
        assert (ask(2)[0], ask(0)[0]) == (500, 200)

        wait_until(lambda: server.metric("connections", allowed) == 1)
        idle = [socket.create_connection(("127.0.0.1", server.port), 60) for _ in range(9)]
        idle[0].sendall(b"POST /v2/mod")
        head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer secret\r\n"
        idle[1].sendall(f"{head}Content-Length: 9\r\n\r\n{{".encode())
        replies = [each.recv(12) for each in idle]
        assert (replies[0], replies[1], replies[-1]) == (b"", b"HTTP/1.1 408", b"HTTP/1.1 503")
        for each in idle:
            each.close()

        held = [pool.submit(ask, 1) for _ in range(3)]
        wait_until(lambda: server.metric("queued_requests", allowed) == 3)
        status, headers, _ = ask(0)
        assert (status, headers["Retry-After"]) == (503, "1")
        server.process.terminate()
        time.sleep(0.2)
        Path("gate").touch()
        for each in held:
            assert_allclose(outputs(each.result()), expected[[1]], atol=1e-5)
        server.process.join(60)
        assert server.process.exitcode == 0


@pytest.mark.slow
def test_workers_serve_and_outlive_a_bad_request(mine, expected):
    with serving(**mine, workers=1) as server:
        edges = tensor("new_edges", [0, 999], shape=[2, 1])
        assert server.ask(body={"inputs": [tensor("ids", [1]), edges]})[0] == 400
        edges["data"] = [0, 1]
        assert not np.allclose(
            outputs(server.ask(body={"inputs": [tensor("ids", [1]), edges]})), expected[1]
        )
        assert_allclose(outputs(server.ask(body=asking(*range(150)))), expected, atol=1e-5)


@pytest.mark.slow
def test_a_worker_outlives_a_batch_that_its_backend_refuses(mine, expected):
    with serving(**mine, workers=1, backend="tests.plugins:RefusesThirteen") as server:
        assert server.ask(body=asking(13))[0] == 400
        assert_allclose(outputs(server.ask(body=asking(14))), expected[[14]], atol=1e-5)


@pytest.mark.parametrize("scenario", ["Offline", "Server", "SingleStream", "MultiStream"])
@pytest.mark.slow
def test_loadgen_scores_an_endpoint_without_the_model(server, mine, expected, scenario):
    data, requests = mine["dataset"], 'requests_total{status="200"}'
    server.ask(body=asking(0))
    before = server.metric(requests), server.metric("ids_total")
    options = {"backend": "http", "url": server.url, "scenario": scenario, "connections": 4}
    rate = {"qps": 20_000, "max_batchsize": None} if scenario == "Server" else {}
    result = rgat_bench.run(dataset=data, **options, **rate, accuracy=True)
    assert (
        result.accuracy_results.good == (expected.argmax(1) == data.y.numpy())[data.test_mask].sum()
    )
    assert "an endpoint answered" in " ".join(result.not_submittable)
    is_one_each = server.metric(requests) - before[0] == server.metric("ids_total") - before[1]
    assert is_one_each == (scenario in ("Server", "SingleStream"))


@pytest.mark.slow
def test_an_endpoint_has_a_load_curve_a_timed_run_and_can_be_verified(server, mine):
    options = {"dataset": mine["dataset"], "url": server.url, "connections": 4}
    (curve,) = rgat_bench.bench(
        **options, backends="http", scenario="Server", qps=[50], time=0.3
    ).curves
    assert curve.points[0].queries
    result = rgat_bench.run(**options, backend="http", count=200)
    assert (result.model.name, result.work, result.args["dtype"]) == ("Endpoint", None, "unknown")
    assert rgat_bench.report("output").exists()
    assert rgat_bench.verify(**options, backend="http", model=mine["model"]).passed


@pytest.mark.slow
def test_a_token_an_error_or_a_timeout_ends_the_run(mine, monkeypatch):
    with serving(TOKEN, **mine, backend=Gated, name="gnn") as server:
        options = {"dataset": mine["dataset"], "backend": "http", "url": server.url, "name": "gnn"}
        with pytest.raises(InputError, match=r"401.*set RGAT_BENCH_TOKEN"):
            rgat_bench.run(**options)
        monkeypatch.setenv(*TOKEN, *TOKEN.values())
        for node, message in ((2, "with 500"), (1, "timed out")):
            with pytest.raises(RunError, match=message):
                rgat_bench.run(**options, nodes=[0, node], timeout=0.5, connections=1, count=64)
        Path("gate").touch()
        assert (
            server.metric('requests_total{status="500"}', {"Authorization": "Bearer secret"}) == 1
        )
    assert not Path("output/results.json").exists()


def test_the_command_finds_a_models_module_in_the_working_directory(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("served_here.py").write_text("from tests.users import sage as make")
    graph = str(write_graphbolt(plain_graph(), "numpy"))
    flags = ["--dataset-path", graph, "--model-name", "served_here:make", "--random-weights"]
    assert main(["serve", *flags, "--layer", "nowhere"]) == 2
    assert "convs" in capsys.readouterr().err  # it lists the loaded model's layers
