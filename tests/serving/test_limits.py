"""Whatever clients send, the server stays within its bounds and goes on answering the others."""

import json
import socket
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from numpy.testing import assert_allclose
from torch_geometric import nn as pyg

import rgat_bench
from rgat_bench import InputError
from tests.serving.servers import INFER, asking, outputs, serving
from tests.support import wait_until
from tests.users import plain_graph, sage, whole_graph_output

pytest.importorskip("prometheus_client")
HEAD = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\n"
on_linux = pytest.mark.skipif(not psutil.LINUX, reason="only Linux can reset a process's peak")


@pytest.fixture(scope="module")
def mine():
    return {"dataset": plain_graph(), "model": sage()}


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), 60)


def growth_during(server, action):
    """Returns the action's result, and how far the server's peak memory rose, in MB."""
    folder = Path(f"/proc/{server.process.pid}")
    (folder / "clear_refs").write_text("5")  # resets the peak
    before, result = psutil.Process(server.process.pid).memory_info().rss, action()
    peak = int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return result, (peak - before) / 1e6


@on_linux
@pytest.mark.parametrize("item", ["{}", "[]"])
@pytest.mark.slow
def test_a_body_of_empty_inputs_is_refused_cheaply(mine, item):
    body = '{"inputs": [' + ",".join([item] * 350_000) + "]}"
    with serving(**mine) as server:
        reply, growth = growth_during(server, lambda: server.ask(body=body))
    assert (reply[0], growth < 50) == (400, True)


@on_linux
@pytest.mark.slow
def test_a_wide_answer_takes_little_more_than_its_values_and_one_too_wide_is_refused():
    data, module = plain_graph(), pyg.SAGEConv(12, 20_000)
    with serving(dataset=data, model=module) as server:
        server.ask(body=asking(*range(150)))
        ids = [*range(150)] * 3
        reply, growth = growth_during(server, lambda: server.ask(body=asking(*ids)))
        assert_allclose(outputs(reply), whole_graph_output(module, data)[ids], atol=1e-4)
        assert growth < 4 * outputs(reply).astype(np.float32).nbytes / 1e6
        status, _, body = server.ask(body=asking(*[0] * 1678))
    assert (status, "at most 1,677 ids" in body["error"]) == (413, True)


def test_chunked_requests_are_charged_by_the_bytes_that_arrive(mine):
    body = json.dumps(asking(3)).encode()
    with serving(**mine) as server, ExitStack() as stack:
        slow = [stack.enter_context(connect(server)) for _ in range(40)]
        for each in slow:
            each.sendall(f"{HEAD}Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n".encode())
        assert server.ask(body=asking(3))[0] == 200
        for each in slow:
            each.sendall(body + b"\r\n0\r\n\r\n")
        assert {each.recv(12) for each in slow} == {b"HTTP/1.1 200"}


def test_probes_and_metrics_are_answered_at_the_limit_of_connections(mine):
    with serving(**mine, max_connections=4) as server, ExitStack() as stack:
        wait_until(lambda: server.metric("connections") == 1)
        for _ in range(4):
            stack.callback((held := server.connect()).close)
            held.request("GET", "/v2")
            held.getresponse().read()
        assert server.ask("/v2/health/live")[0] == 200
        assert server.ask(body=asking(0))[0] == 503
        assert server.metric("refused_connections_total") == 1


def test_a_second_server_is_refused_while_the_first_still_loads(mine):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    class StartsAnother(rgat_bench.Backend):
        def __init__(self, workload):
            assert not started, "the second server has begun to load"
            started.append(self)
            rgat_bench.serve(**options)

        def predict(self, seeds):
            return torch.zeros(len(seeds), 5)

    options, started = mine | {"backend": StartsAnother, "port": port, "device": "cpu"}, []
    with pytest.raises(InputError, match=f"cannot listen on 127.0.0.1, port {port}"):
        rgat_bench.serve(**options)
