"""A server starts, takes a new model and stops without losing a request."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch_geometric import nn as pyg

from tests.serving.servers import INFER, Server, asking, outputs, serving
from tests.support import ROOT, wait_until
from tests.times.graphs import NODES, one_type

MINE = {"dataset_path": "graph.pt", "model_path": "state.pt", "model_name": f"{__name__}:for_graph"}


def for_graph(data):
    while Path("wait").exists():
        Path("waiting").touch()
        threading.Event().wait(0.01)
    return pyg.GraphSAGE(data.num_features, 8, 2, 3)


def saved_model():
    """Returns every node's outputs."""
    torch.save(data := one_type("edges", seed=0), "graph.pt")
    torch.manual_seed(len(list(Path().glob("saved-*"))))
    Path(f"saved-{torch.initial_seed()}").touch()
    torch.save((model := pyg.GraphSAGE(6, 8, 2, 3)).state_dict(), "state.pt")
    return model(data.x, data.edge_index).detach().numpy()


def test_it_is_live_while_it_loads_and_ready_only_afterwards():
    expected = saved_model()
    Path("wait").touch()
    with serving(**MINE, waits=False) as server:
        assert server.ask("/v2/health/live")[0] == 200
        for path, body in [
            ("/v2/health/ready", None),
            ("/v2/models/model", None),
            (INFER, asking(0)),
        ]:
            assert server.ask(path, body)[0] == 503
        Path("wait").unlink()
        wait_until(lambda: server.ask("/v2/models/model/ready")[0] == 200)
        np.testing.assert_allclose(outputs(server.ask(INFER, asking(3))), expected[3:4], atol=1e-5)
        config = server.ask("/v2/models/model/config")[2]
        assert config["input"][0] == {
            "name": "ids",
            "data_type": "TYPE_INT64",
            "dims": [-1],
            "optional": True,
        }
        assert config["output"] == [{"name": "output", "data_type": "TYPE_FP32", "dims": [-1, 3]}]


def test_sighup_switches_to_the_new_weights_with_no_request_dropped_or_else_keeps_the_old():
    first = saved_model()
    is_done = threading.Event()
    with serving(**MINE) as server, ThreadPoolExecutor(4) as threads:

        def keep_asking(node):
            replies = []
            while not is_done.is_set():
                replies.append(server.ask(INFER, asking(node)))
            return [(reply[2]["model_version"], outputs(reply)[0]) for reply in replies]

        def reload(outcome):
            os.kill(server.process.pid, signal.SIGHUP)
            wait_until(lambda: f'outcome="{outcome}"' in server.ask("/metrics")[2])
            (version,) = server.ask("/v2/models/model")[2]["versions"]
            assert server.ask(INFER, asking(0))[2]["model_version"] == version
            assert f'model_info{{version="{version}"}}' in server.ask("/metrics")[2]
            return version

        callers = [threads.submit(keep_asking, node) for node in range(3)]
        try:
            Path("state.pt").write_bytes(b"cut short")
            expected = {reload("failed"): first}
            second = saved_model()
            expected[reload("done")] = second
        finally:
            is_done.set()
    assert len(expected) == 2
    for node, caller in enumerate(callers):
        for version, found in caller.result():
            np.testing.assert_allclose(found, expected[version][node], atol=1e-5)


def test_sigterm_does_not_wait_for_a_reload():
    saved_model()
    with serving(**MINE) as server:
        Path("wait").touch()
        os.kill(server.process.pid, signal.SIGHUP)
        wait_until(Path("waiting").exists)
        server.process.terminate()
        server.process.join(30)
        assert server.process.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can signal a thread by its id")
def test_signals_that_go_to_another_thread_are_obeyed():
    saved_model()
    with serving(**MINE) as server:
        threads = {thread.id for thread in psutil.Process(server.process.pid).threads()}
        other = min(threads - {server.process.pid})
        os.kill(other, signal.SIGHUP)
        wait_until(lambda: 'outcome="done"' in server.ask("/metrics")[2])
        os.kill(other, signal.SIGTERM)
        server.process.join(30)
        assert server.process.exitcode == 0


def test_after_sigterm_readiness_fails_first_and_every_whole_request_is_answered():
    saved_model()
    body = json.dumps(asking(1))
    request = (
        f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    with serving(**MINE, drain=1.5) as server:
        server.process.terminate()
        wait_until(lambda: server.ask("/v2/health/ready")[0] == 503)
        assert server.ask("/v2/health/live")[0] == server.ask(INFER, asking(1))[0] == 200
        # These wait in the system's queue until the drain is over.
        os.kill(server.process.pid, signal.SIGSTOP)
        connections = [socket.create_connection(("127.0.0.1", server.port), 30) for _ in range(40)]
        for connection in connections:
            connection.sendall(request.encode())
        threading.Event().wait(1.5)
        os.kill(server.process.pid, signal.SIGCONT)
        for connection in connections:
            with connection:
                assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        server.process.join(30)
        assert server.process.exitcode == 0


@pytest.mark.slow
def test_the_log_has_times_refusals_and_reloads_as_json_and_probes_need_no_torch():
    saved_model()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in MINE.items()]
    command = [sys.executable, "-m", "rgat_bench", "serve", *flags, "--device=cpu"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([*command, "--warm-up-only"], env=environment, check=True)
    command += ["--port=0", "--log-format=json", "--drain=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        lines = map(json.loads, process.stderr)
        try:
            serving_at = next(
                m for line in lines if (m := re.search(r"http://.*:(\d+)", line["message"]))
            )
            assert Server(int(serving_at[1]), process).ask(INFER, asking(NODES))[0] == 400
            refusal = next(lines)
            process.send_signal(signal.SIGHUP)
            assert next(line for line in lines if line.get("event") == "reloaded")["version"]
        finally:
            process.terminate()
    assert (refusal["event"], refusal["status"], refusal["path"]) == ("refusal", 400, INFER)
    assert datetime.fromisoformat(refusal["time"]).tzinfo
    assert process.returncode == 0
    imports = "import sys, rgat_bench.tools.serve, rgat_bench.serving.operating"
    check = f"{imports}; exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], env=environment, check=True)
