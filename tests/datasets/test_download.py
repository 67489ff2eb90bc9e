"""`download`, against a loopback server that fails as real mirrors do."""

import hashlib
import io
import os
import shutil
import subprocess
import tarfile
import threading
import time
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from rgat_bench import IGBH, InputError, RunError, download
from rgat_bench.cli.main import main
from rgat_bench.datasets.downloads.sources import SOURCES, Source
from tests.support import PROGRAM

BODY = os.urandom(3_500_000)
FILE = Path("data/RGAT.pt")


class Mirror(BaseHTTPRequestHandler):
    """The first part of the path says how it behaves."""

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        _, manner, name = self.path.split("/", 2)
        body = self.server.files.get(name, BODY)
        body = body[::-1] if manner == "corrupt" else body
        if manner == "forbidden":
            return self.send_error(403)
        asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
        start = 0 if manner == "no-ranges" else asked
        if start >= len(body):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        if self.command == "GET":
            self.server.starts.append(asked)
            end = {"flaky": start + 2**20, "dies": 2**21, "stalls": 2**21}.get(manner, len(body))
            if manner == "together":
                self.server.meeting.wait(10)
            self.wfile.write(body[start:end])
            if manner == "stalls":
                self.server.closing.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.starts, server.closing = {}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def fetch(server, monkeypatch):
    monkeypatch.setitem(SOURCES, "checkpoint", Source((), {FILE.name: md5(BODY)}))

    def fetch(*manners, what="checkpoint"):
        return download(what=what, output="data", mirrors=[f"{server.url}/{m}" for m in manners])

    return fetch


def md5(data):
    return hashlib.md5(data).hexdigest()


@pytest.mark.parametrize("first", ["good", "flaky", "forbidden", "corrupt", "dies"])
def test_a_bad_mirror_is_resumed_or_passed_over(fetch, first):
    assert fetch(first, "good").read_bytes() == BODY
    assert [file.name for file in Path("data").glob("RGAT*")] == [FILE.name]


def test_the_command_fails_and_leaves_no_file_when_no_mirror_serves(fetch, server, capsys):
    mirrors = ",".join(f"{server.url}/{manner}" for manner in ("forbidden", "corrupt", "dies"))
    command = ["download", "checkpoint", "--output=data", "--mirrors"]
    assert main([*command, mirrors]) == 1
    failure = capsys.readouterr().err.partition("failed: ")[2]
    assert all(cause in failure for cause in ("403", "the md5 is", "Incomplete"))
    assert not FILE.exists()
    assert main([*command, f"{mirrors},{server.url}/flaky"]) == 0
    assert FILE.read_bytes() == BODY


@pytest.mark.parametrize(
    ("manner", "cause"), [("forbidden", "403"), ("corrupt", "the md5 is"), ("dies", "Incomplete")]
)
def test_a_failure_names_its_cause_and_leaves_no_final_file(fetch, manner, cause):
    with pytest.raises(RunError, match=cause):
        fetch(manner)
    assert not FILE.exists()


@pytest.mark.parametrize("second", ["good", "no-ranges"])
def test_the_next_run_asks_only_for_the_rest(fetch, server, second):
    with pytest.raises(RunError):
        fetch("dies")
    assert fetch(second).read_bytes() == BODY
    assert server.starts[-1] == 2**21


def test_a_whole_file_is_not_fetched_again(fetch, server):
    fetch("good")
    FILE.rename("data/RGAT.pt.partial")  # as after a kill while its md5 was being taken
    assert fetch("good").read_bytes() == BODY
    fetch("good")
    assert server.starts == [0]


def test_another_file_of_that_name_is_kept(fetch):
    FILE.parent.mkdir()
    FILE.write_text("mine")
    with pytest.raises(InputError, match="not the published file"):
        fetch("good")
    assert FILE.read_text() == "mine"


def test_too_little_space_is_found_first(fetch, server, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(InputError, match="the download needs"):
        fetch("good")
    assert not server.starts


def test_the_next_run_finishes_a_killed_download(server):
    command = [*PROGRAM, "download", "large", "--output=data", "--mirrors"]
    with subprocess.Popen([*command, f"{server.url}/stalls"]) as program:
        while not any(file.stat().st_size >= 2**20 for file in Path().rglob("*.partial")):
            assert program.poll() is None
            time.sleep(0.02)
        program.kill()
    assert not list(Path().rglob("*.npy"))
    download(what="large", output="data", mirrors=f"{server.url}/good")
    assert any(server.starts)
    assert [file.read_bytes() == BODY for file in Path().rglob("*.npy")] == [True] * 14


def publish_archive(server, monkeypatch, fill):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        fill(archive)
    server.files["tiny.tar.gz"] = buffer.getvalue()
    source = Source((), {"tiny.tar.gz": md5(buffer.getvalue())}, "tiny", unpacked_bytes=1)
    monkeypatch.setitem(SOURCES, "tiny", source)


def test_an_archive_unpacks_into_a_dataset(fetch, server, monkeypatch, small):
    publish_archive(
        server, monkeypatch, lambda tar: tar.add(small["dataset_path"] / "tiny", "tiny")
    )
    Path("data/.tiny.unpacking/tiny/processed").mkdir(parents=True)  # from a killed attempt
    assert len(IGBH(fetch("good", what="tiny")).query_nodes) == 200
    assert [path.name for path in Path("data").glob("*tiny*")] == ["tiny"]


def test_an_archive_cannot_write_outside_its_folder(fetch, server, monkeypatch):
    publish_archive(server, monkeypatch, lambda tar: tar.addfile(tarfile.TarInfo("../../escaped")))
    with pytest.raises(RunError, match="cannot unpack"):
        fetch("good", what="tiny")
    assert not Path("escaped").exists()
    assert not Path("data/tiny").exists()


def test_files_come_at_once_and_are_never_read_again_and_a_bad_one_stops_no_other(
    server, fetch, monkeypatch
):
    files = {"a": md5(BODY), "b": md5(BODY), "bad": md5(b"")}
    monkeypatch.setitem(SOURCES, "cora", Source((), files))
    monkeypatch.delattr("rgat_bench.datasets.downloads.fetching.md5_of")
    server.meeting = threading.Barrier(3)
    with pytest.raises(RunError, match="together/bad: the md5 is"):
        fetch("together", what="cora")
    assert Path("data/a").read_bytes() == Path("data/b").read_bytes() == BODY
    assert not Path("data/bad").exists()


def test_the_checksums_are_the_publishers(shared):
    published = (shared / "data/igbh-full/checksums.md5").read_text().splitlines()
    for name, checksum in SOURCES["full"].files.items():
        assert any(line.startswith(checksum) and line.endswith(name) for line in published)
    for name, checksum in SOURCES["cora"].files.items():
        assert md5((shared / "data/planetoid/Cora/raw" / name).read_bytes()) == checksum


def test_the_sizes_that_come_file_by_file_know_both_of_igbs_hosts():
    hosts = {"igb-public-awsopen.s3.amazonaws.com", "igb-public.s3.us-east-2.amazonaws.com"}
    for size in ("large", "full"):
        assert hosts <= {mirror.split("/")[2] for mirror in SOURCES[size].mirrors}
