"""`--backend http` measures endpoints other than ours, and knows when it is itself the limit."""

import json
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import rgat_bench
from rgat_bench.cli.text import summarise
from tests import forked
from tests.support import wait_until
from tests.users import plain_graph


class Bare(BaseHTTPRequestHandler):
    """Lists no tensors, as KServe and MLServer do by default. A node's class is its id modulo 5."""

    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def do_GET(self):
        self.reply({"name": "model", "platform": "", "inputs": [], "outputs": []})

    def do_POST(self):
        (ids,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
        time.sleep(self.server.seconds)
        rows = np.eye(5)[np.array(ids["data"]) % 5]
        output = {"name": "output-0", "datatype": "FP32", "shape": rows.shape}
        self.reply({"model_name": "model", "outputs": [output | {"data": rows.ravel().tolist()}]})

    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Length", len(text := json.dumps(body).encode()))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *arguments):
        pass


def _serve(seconds, port_file):
    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", 0), Bare)
    server.seconds = seconds
    port_file.symlink_to(str(server.server_port))
    server.serve_forever()


@contextmanager
def endpoint(seconds):
    """Yields the options of a run against an endpoint that takes this long over any request."""
    process = forked.started(_serve, seconds, port_file := Path("port").absolute())
    try:
        wait_until(port_file.is_symlink)
        yield {"dataset": plain_graph(), "url": f"http://127.0.0.1:{port_file.readlink()}"}
    finally:
        process.kill()


def test_an_endpoint_that_lists_no_tensors_is_scored():
    with endpoint(0) as options:
        score = rgat_bench.run(**options, backend="http", accuracy=True).accuracy_results
    data = options["dataset"]
    assert score.good == (np.arange(150) % 5 == data.y.numpy())[data.test_mask].sum()


@pytest.mark.slow
def test_a_figure_that_our_client_limited_is_not_given_as_the_endpoints():
    with endpoint(0.05) as options:
        options |= {"connections": 2, "time": 1}
        result = rgat_bench.run(**options, backend="http", max_batchsize=1)
        (curve,) = rgat_bench.bench(
            **options, backends="http", scenario="Server", max_latency=0.2
        ).curves
    assert result.valid
    assert "all 2 connections were busy" in result.client_limit
    assert "Our client limited" in " ".join(summarise(result).split())
    assert "Our client limited" in curve.headline()
    first_screen = rgat_bench.report("output").with_suffix(".md").read_text().split("\n## ")[0]
    assert "limited by our client, and is not ranked" in first_screen


@pytest.mark.slow
def test_a_slow_endpoint_is_its_own_limit():
    with endpoint(0.05) as options:
        result = rgat_bench.run(**options, backend="http", scenario="SingleStream", count=70)
    assert (result.valid, result.client_limit) == (True, None)


@pytest.mark.slow
def test_the_wait_for_a_connection_counts_as_latency():
    with endpoint(0.02) as options:  # the queries come in 0.1 s, and take a second in turn
        options |= {"scenario": "Server", "qps": 500, "count": 50, "connections": 1}
        result = rgat_bench.run(**options, backend="http", max_batchsize=4, timeout=0.7)
    assert result.performance.latencies["99"] > 0.8
