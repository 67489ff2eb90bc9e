"""The client speaks HTTP with any server, says why one failed, and sends each query on its own."""

import json
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import SimpleQueue
from threading import Barrier, Thread

import numpy as np
import pytest

from rgat_bench import InputError, RunError
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.datasets.pyg import PygObject
from rgat_bench.datasets.selection import Selection
from rgat_bench.endpoints.client import EndpointClient, HttpOptions
from rgat_bench.endpoints.client_questions import GraphQuestions, Subject
from rgat_bench.endpoints.client_replay import RequestFile
from rgat_bench.engine.requests import Request, Stream
from rgat_bench.graph.clock import Clock
from rgat_bench.graph.prepared_dataset import Preparation
from rgat_bench.harness.endpoint import Endpoint
from tests.serving.servers import asking, tensor
from tests.support import wait_until
from tests.users import plain_graph

OK = b"HTTP/1.1 200 OK\r\n"
NODES = Subject(("node",))
IDS = np.array([7, 8])


def plainly(body):
    return [OK + b"Content-Length: %d\r\n\r\n" % len(body) + body]


class Scripted(BaseHTTPRequestHandler):
    """A node's class is its id's length. `server.frame` gives the pieces to send; None hangs up."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.server.heads.append((self.path, self.headers["Host"]))
        self.wfile.write(*plainly(json.dumps(self.server.metadata).encode()))

    def do_POST(self):
        inputs = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
        self.server.asked.append(inputs)
        classes = tensor("output", [len(str(each)) for each in inputs[0]["data"]])
        for place, piece in enumerate(
            self.server.frame(json.dumps({"outputs": [classes]}).encode())
        ):
            time.sleep(0.005 * bool(place))
            if piece is None:
                self.close_connection = True
            else:
                with suppress(ConnectionError):
                    self.wfile.write(piece)


class Listening(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def scripted(tls=None, **metadata):
    with Listening(("127.0.0.1", 0), Scripted) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.frame, server.metadata, server.asked, server.heads = plainly, metadata, [], []
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def client_for(url, **options):
    return EndpointClient(dict(HttpOptions(url=url, **options)))


@contextmanager
def asking_about(server, subject=NODES, **options):
    client = client_for(server.url, **options)
    questions = GraphQuestions(client, subject)
    with closing(client):
        yield client, questions


FRAMINGS = {
    "in pieces": lambda body: [OK + b"Content-Le", b"ngth: %d\r\n\r\n{" % len(body), body[1:]],
    "chunked": lambda body: [
        OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n",
        b"%x\r\n%b\r\n0\r\n\r\n" % (len(body) - 1, body[1:]),
    ],
    "until it closes": lambda body: [b"HTTP/1.0 200 OK\r\n\r\n", body, None],
    "once on each connection": lambda body: [
        OK + b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body),
        None,
    ],
    "after a hint": lambda body: [b"HTTP/1.1 103 Early Hints\r\n\r\n", *plainly(body)],
    "long": lambda body: plainly(body + b" " * 1_000_000),
}


@pytest.mark.parametrize("framing", FRAMINGS)
def test_an_answer_is_read_however_it_is_framed(framing):
    with scripted() as server, asking_about(server, connections=1) as (_, questions):
        server.frame = FRAMINGS[framing]
        assert [questions.predict(np.array([n])).item() for n in (1, 22, 333)] == [1, 2, 3]


FAULTS = {
    "closed the connection": lambda body: [None],
    "did not answer: it closed": lambda body: [plainly(body)[0][:-1], None],
    "not an HTTP response": lambda body: [b"SSH-2.0\r\n"],
    "timed out after 0.5 s": lambda body: [OK],
    "infer with 302": lambda body: [b"HTTP/1.1 302 Found\r\nContent-Length: 0\r\n\r\n"],
    "cannot be read.*Invalid JSON": lambda body: plainly(b"<html>"),
    r"shape \[1\], for 2 samples": lambda body: plainly(
        json.dumps({"outputs": [tensor("output", [1])]}).encode()
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_the_request_is_not_repeated(message):
    with scripted() as server, asking_about(server, timeout=0.5) as (_, questions):
        server.frame = FAULTS[message]
        with pytest.raises(RunError, match=message):
            questions.predict(IDS)
        server.frame = plainly
        assert questions.predict(np.array([123])).tolist() == [3]
        assert [inputs[0]["data"] for inputs in server.asked] == [[0], [7, 8], [123]]


def test_an_idle_connection_that_the_server_closes_is_replaced():
    with scripted() as server, asking_about(server, connections=1) as (client, questions):
        server.frame = lambda body: [*plainly(body), None]
        questions.predict(IDS)
        wait_until(lambda: not client.pool._connections)
        assert questions.predict(IDS).tolist() == [1, 1]


def test_a_port_where_nothing_listens_is_bad_input():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="did not answer: cannot connect"):
            client_for(f"http://127.0.0.1:{held.getsockname()[1]}")


def test_the_path_and_the_host_header_reach_an_ingress():
    with scripted() as server:
        client_for(f"{server.url}/a b/v2/", name="x/y", host_header="gnn.example").close()
        assert server.heads[1] == ("/a%20b/v2/models/x%2Fy", "gnn.example")
        for bad in ("", "gnn\r\nX: y", "http://gnn.example"):
            with pytest.raises(InputError, match="--host-header must be"):
                client_for(server.url, host_header=bad)
        with pytest.raises(InputError, match="no password"):
            client_for(server.url.replace("//", "//me:secret@"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl to make a certificate")
def test_https_needs_a_trusted_certificate_for_the_hosts_name(monkeypatch):
    flags = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out certificate"
    names = "-subj /CN=gnn.example -addext subjectAltName=DNS:gnn.example"
    subprocess.run(f"openssl req -x509 {flags} {names}".split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("certificate", "key")
    with scripted(tls) as server:
        with pytest.raises(InputError, match=r"self.signed"):
            client_for(server.url, host_header="gnn.example")
        monkeypatch.setenv("SSL_CERT_FILE", "certificate")
        with pytest.raises(InputError, match="mismatch"):
            client_for(server.url)
        with asking_about(server, host_header="gnn.example:443") as (_, questions):
            for framing in FRAMINGS.values():
                server.frame = framing
                assert questions.predict(IDS).tolist() == [1, 1]


def test_queries_are_split_but_never_merged_and_fill_every_connection():
    with scripted() as server, asking_about(server, connections=3) as (client, questions):
        together = Barrier(3, timeout=10)
        server.frame = lambda body: (together.wait(), plainly(body))[1]
        stream = Stream((batches := SimpleQueue()).put)
        queries = [[1], [20], [300, 4, 50], [600], [7]]
        requests = [Request(np.array(ids), stream=stream, tags=ids) for ids in queries]
        Endpoint(client, questions, max_batchsize=2).submit(requests)
        answers = {}
        while len(answers) < 7:
            batch = batches.get(timeout=10)
            answers.update(zip(batch.tags, batch.output, strict=True))
    assert answers == {n: len(str(n)) for ids in queries for n in ids}
    sent = sorted(inputs[0]["data"] for inputs in server.asked[1:])
    assert sent == [[1], [7], [20], [50], [300, 4], [600]]


def test_closing_ends_what_is_under_way_and_later_queries_raise_nothing_into_loadgen():
    with scripted() as server:
        client = client_for(server.url, connections=1)
        endpoint = Endpoint(client, GraphQuestions(client, NODES), max_batchsize=1)
        server.frame = lambda body: []
        stream = Stream(print)
        endpoint.submit([Request(IDS, stream=stream)])
        wait_until(lambda: len(server.asked) == 2)
        endpoint.close()
        endpoint.submit([Request(IDS, stream=stream)])
        with pytest.raises(RunError, match="the client has been closed"):
            endpoint.wait(stream)


def named(keys):
    data = plain_graph()
    data.key = keys
    dataset = PygObject(data, "the graph", Preparation(), Selection())
    return Subject(("node",), OwnIds(dataset, {"": "key"}, ["node"]))


def listing(datatype, *others):
    return [
        {"name": name, "datatype": datatype, "shape": [-1, 1]} for name in ("node_ids", *others)
    ]


TEXTS = [f"n{n}" for n in range(150)]
LARGE = [2**40 + n for n in range(150)]


@pytest.mark.parametrize(
    ("keys", "inputs", "sent"),
    [
        (TEXTS, [], tensor("ids", ["n7", "n8"], "BYTES")),
        (LARGE, [], tensor("ids", LARGE[7:9])),
        (LARGE, listing("BYTES"), tensor("node_ids", list(map(str, LARGE[7:9])), "BYTES", [2, 1])),
    ],
)
def test_own_ids_go_in_the_form_that_the_endpoint_lists(keys, inputs, sent):
    with scripted(inputs=inputs) as server, asking_about(server, named(keys)) as (_, questions):
        questions.predict(IDS)
    assert server.asked[-1] == [sent]


CLOCK = Clock(attribute="when", owners=frozenset(), dtype=np.dtype(float))


def test_times_that_are_floats_go_as_they_were_given():
    with (
        scripted(inputs=listing("INT64", "time")) as server,
        asking_about(server, NODES._replace(clock=CLOCK)) as (_, questions),
    ):
        questions.predict(IDS, CLOCK.asked([-0.1, 2.5], 2))
    assert server.asked[-1][1] == tensor("time", [-0.1, 2.5], "FP64", [2, 1])


@pytest.mark.parametrize(
    ("subject", "metadata", "message"),
    [
        (lambda: NODES, {"inputs": listing("BYTES")}, "name them with --id-attribute"),
        (lambda: named(LARGE), {"inputs": listing("INT32")}, "INT32, which cannot hold"),
        (lambda: named(TEXTS), {"inputs": listing("INT64")}, "INT64, which cannot hold"),
        (lambda: NODES._replace(clock=CLOCK), {"inputs": listing("INT64")}, "no input time"),
        (lambda: NODES, {"inputs": [{"name": "ids"}]}, "does not give the protocol's metadata"),
    ],
)
def test_an_endpoint_that_would_misread_the_samples_is_refused(subject, metadata, message):
    with scripted(**metadata) as server, pytest.raises(InputError, match=message):
        GraphQuestions(client_for(server.url), subject())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_requests_may_have_a_bom_crlf_and_blank_lines(encoding):
    first = json.dumps(asking(1) | {"parameters": {"only_theirs": 1}})
    second = json.dumps({"inputs": [tensor("ids", ["a\u2028b"], "BYTES")]}, ensure_ascii=False)
    (file := Path("requests.jsonl")).write_bytes(f"{first}\r\n \r\n{second}\n\n".encode(encoding))
    assert RequestFile(file).bodies == {1: first.encode(), 3: second.encode()}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"inputs": []}\n\n{"inputs":\n', "line 3, is not a request.*Invalid JSON"),
        (b'{"ids": [1]}', "line 1, is not a request: inputs"),
        (b'\n{"inputs": [], "id": "\xff"}', "line 2"),
        (b" \n", "has no requests"),
    ],
)
def test_a_bad_line_is_named(content, message):
    (file := Path("requests.jsonl")).write_bytes(content)
    with pytest.raises(InputError, match=message):
        RequestFile(file)
