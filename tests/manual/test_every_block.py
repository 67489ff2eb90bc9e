"""Runs every command and Python block of the README and the docs, in order, on small data.

A new one is run as it stands, unless it is listed here with the reason why it cannot be.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from rgat_bench.analysis.forecasting.result import Effort
from rgat_bench.backends.registry import find_backend
from rgat_bench.cli.commands import RUN, SUBCOMMANDS
from rgat_bench.cli.main import main
from rgat_bench.host.versions import tomllib
from rgat_bench.runtime.flags import Parser
from tests.manual import workspace
from tests.manual.reading import PAGES, blocks_of, commands_of, shows
from tests.support import PROGRAM, ROOT, wait_until

NOT_RUN = {
    r"pip install \.$": "the quick start's own test runs it",
    r"pip install '\.\[": "tests reach no index; the extras' names are checked",
    r"make test$": "it runs these tests",
    r".*--device cuda --dtype fp16$": "it needs a GPU, where `make gpu` makes such runs",
    r"conda env create": "`make test-dgl` makes this environment",
    r"rgat-bench download": "tests reach only loopback, where test_download.py has its servers",
    r"rgat-bench split": "it needs IGBH-full's papers, as test_split.py gives it",
    r"ray start": "it needs several machines; test_scaling.py has two nodes on loopback",
    r"source poplar_sdk|.*--backend poptorch": "it needs Graphcore's SDK",
    r".*--workers \w+ --shard-features": "it needs GPUs; test_cuda_shards.py has two workers",
    r"python -m submission_checker": "it is MLCommons' checker, which test_submit.py runs",
    r"python tools/accuracy_igbh": "it is MLCommons' script, which test_submit.py runs",
}
OF_OTHER_MACHINES = {"/data/": "", "--disk /data": "--disk .", "HEAD:6379": "local"}
SHORTENED = {
    r"generate .*--shape full": "--papers 2000 --features 4",
    r"generate --output graph$": "--scale 0.003 --features 4",
    r"train": "--epochs 1",
    r"submit .*--dataset-path": "--division open --quick --count 400",
    r"submit": "--count 2000",
    r"compare": "--time 0.2 --budget 1",
    r"tune": "--budget 1",
    r"bench": "--time 0.2 --repeats 1",
    r"forecast": "--max-batchsize 16",
    r"--(?!.*--accuracy)": "--count 500",
}
"""The first pattern that matches a command's arguments adds these flags after them."""
LANGUAGES = "sh", "python", "json", "toml", "text", "mermaid"
WITH_OUTPUT = "first-model", "why-not-fused", "time", "changing-graphs"
"""On these pages, a text block has what the block before it prints."""
JUDGED_BY_SPEED = r"compare|.*--scenario Server"
CHECK_OF_A_REHEARSAL = "check output/submission"
VARIABLES = {"PID": "SERVER"}


def is_not_run(words):
    return any(re.match(pattern, shlex.join(words)) for pattern in NOT_RUN)


def every_command():
    for page in PAGES:
        variables = dict(VARIABLES)
        for block in (block for block in blocks_of(page) if block.language == "sh"):
            yield from commands_of(block.text, variables)


def test_what_is_not_run_is_still_in_the_docs_and_has_real_flags_and_extras():
    left_out = [words for words in every_command() if is_not_run(words)]
    for pattern in NOT_RUN:
        assert any(re.match(pattern, shlex.join(words)) for words in left_out), pattern
    for program, *arguments in left_out:
        if program == "rgat-bench":
            command = RUN if arguments[0][0] == "-" else SUBCOMMANDS[arguments.pop(0)]
            Parser(program, command.settings).options(arguments)
        for extras in re.findall(r"^\.\[(.*)\]$", arguments[-1]):
            for extra in extras.split(","):
                assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()


class Reader:
    """Follows one page. A server that it starts runs until the next one, or the page's end."""

    def __init__(self, page, stack, capture):
        self.variables, self.names = dict(VARIABLES), workspace.names_for(page)
        self.stack = stack
        self.server = None
        self.capture = capture
        self.shows_output = Path(page).stem in WITH_OUTPUT
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def text(self, text):
        if self.shows_output:
            printed = self.capture.readouterr().out
            assert shows(text, printed), printed

    def mermaid(self, text):
        assert text.split()[0] in ("flowchart", "sequenceDiagram")

    def json(self, text):
        json.loads(text)

    def toml(self, text):
        """It registers backends."""
        (group, entries), *_ = tomllib.loads(text)["project"]["entry-points"].items()
        assert group == "rgat_bench.backends"
        assert all(map(find_backend, entries.values()))

    def python(self, code):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        exec(code.replace("time=10", "time=0.5").replace("quick=True", "count=500"), self.names)

    def sh(self, script):
        for text, own in (OF_OTHER_MACHINES | {"8000": str(self.port)}).items():
            script = script.replace(text, own)
        for words in commands_of(script, self.variables):
            if is_not_run(words):
                continue
            print("$", shlex.join(words))
            match words:
                case ["rgat-bench", "serve", *flags] if "--warm-up-only" not in flags:
                    self._serve(flags)
                case ["rgat-bench", *arguments] | ["python", "main.py", *arguments]:
                    self._call(arguments)
                case ["curl", *arguments]:
                    command = ["curl", "--fail", "--noproxy", "*", *arguments]
                    print(answer := subprocess.check_output(command, text=True))
                    assert json.loads(answer)
                case ["kill", "-HUP", "SERVER"]:
                    self.server.send_signal(signal.SIGHUP)
                    wait_until(lambda: 'reloads_total{outcome="done"} 1' in self._page("/metrics"))
                case ["head" | "cat" | "ls", *_]:
                    print(subprocess.check_output(words, text=True))
                case _:
                    pytest.fail(f"nothing runs `{shlex.join(words)}`, and NOT_RUN gives no reason")

    def _call(self, arguments):
        line = shlex.join(arguments)
        more = next((flags for start, flags in SHORTENED.items() if re.match(start, line)), "")
        status = main([*arguments, *more.split()])
        if line == CHECK_OF_A_REHEARSAL:
            assert status == 3
            return
        assert status == 0 or (status == 3 and re.match(JUDGED_BY_SPEED, line)), line

    def _serve(self, flags):
        self.stack.close()
        self.server = subprocess.Popen([*PROGRAM, "serve", *flags, "--port", str(self.port)])
        self.stack.enter_context(self.server)
        self.stack.callback(self.server.terminate)
        wait_until(lambda: self._page("/v2/health/ready"))

    def _page(self, path):
        """Is empty unless the server answers with 200."""
        assert self.server.poll() is None
        with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", self.port)) as client:
            client.request("GET", path)
            if (answer := client.getresponse()).status == 200:
                return answer.read().decode()
        return ""


@pytest.fixture(scope="module")
def files(small, tmp_path_factory):
    workspace.make_files(folder := tmp_path_factory.mktemp("manual"), small)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
def test_a_reader_can_follow_the_page(page, files, request, monkeypatch, capfd):
    shutil.copytree(files, Path(), dirs_exist_ok=True)
    for build in (Path(), Path("old")):
        build.mkdir(exist_ok=True)
        (build / "main.py").symlink_to(ROOT / "main.py")
    if re.search(r"--dataset (acm|cora)", (ROOT / page).read_text()):
        workspace.link_public_data(request.getfixturevalue("shared"))
    monkeypatch.setenv("RGAT_BENCH_SHM", "shared")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    monkeypatch.setattr("rgat_bench.tools.forecast.EFFORT", Effort(5000, 5000, 32, 1 << 25, 0.01))
    with ExitStack() as stack:
        reader = Reader(page, stack, capfd)
        for language, text in blocks_of(page):
            assert language in LANGUAGES, "a block must name its language"
            getattr(reader, language)(text)
    for name in (
        "mine",
        "pieces",
        "layers",
        "shop",
        "films",
        "my_models",
        "my_package",
        "my_package.models",
    ):
        sys.modules.pop(name, None)
