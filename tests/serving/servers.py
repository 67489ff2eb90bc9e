"""Starts `serve` in a process of its own, on loopback, and talks to it."""

import http.client
import json
import os
import pickle
import socket
from contextlib import contextmanager, suppress

import numpy as np

import rgat_bench
from rgat_bench.options.pickling import pickled
from tests import forked
from tests.support import wait_until

INFER, UPDATE = "/v2/models/model/infer", "/v2/models/model/update"


def _serve(options, environment):
    os.environ.update(environment)
    rgat_bench.serve(**pickle.loads(options))


class Server:
    def __init__(self, port, process):
        self.port, self.process, self.url = port, process, f"http://127.0.0.1:{port}"

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def ask(self, path=INFER, body=None, headers=(), method=None):
        """Returns the status, the headers and the JSON or text."""
        connection = self.connect()
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, dict(headers))
        response = connection.getresponse()
        text = response.read().decode(errors="replace")
        connection.close()
        is_json = "json" in response.headers.get("Content-Type", "")
        return response.status, response.headers, json.loads(text) if is_json else text

    def metric(self, name, headers=()):
        lines = self.ask("/metrics", headers=headers)[2].splitlines()
        return next(
            float(line.split()[-1]) for line in lines if line.startswith(f"rgat_bench_{name}")
        )


def tensor(name, data, datatype="INT64", shape=None):
    return {"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}


def asking(*ids):
    return {"inputs": [tensor("ids", list(ids))]}


def outputs(reply):
    status, _, body = reply
    assert status == 200, body
    (output,) = body["outputs"]
    assert (output["name"], output["datatype"]) == ("output", "FP32")
    return np.reshape(output["data"], output["shape"])


@contextmanager
def serving(environment=(), waits=True, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    given = pickled({"device": "cpu", "port": port, "drain": 0} | options)
    server = Server(port, process := forked.started(_serve, given, dict(environment)))

    def is_ready():
        assert process.is_alive()
        with suppress(ConnectionError):
            return server.ask("/v2/health/ready")[0] == 200 or not waits
        return False

    try:
        wait_until(is_ready)
        yield server
    finally:
        process.terminate()
        process.join(30)
        process.kill()
