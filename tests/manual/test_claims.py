"""The docs' examples do what the text around them says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rgat_bench
from rgat_bench.cli.main import main
from rgat_bench.datasets.pyg import PygDataset
from rgat_bench.graph.prepared_dataset import Preparation
from rgat_bench.models.training import Trainer
from tests.manual.reading import blocks_of, first_block
from tests.manual.workspace import names_for
from tests.support import ROOT


def blocks(page, language):
    return [block.text for block in blocks_of(page) if block.language == language]


@pytest.mark.slow
def test_the_readmes_quick_start(tmp_path):
    shutil.copytree(ROOT, "clone", ignore=shutil.ignore_patterns(".*", "tests", "output", "build"))
    # pip builds and installs the package alone, since tests reach no index.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "false"}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | offline | {"PIP_TARGET": str(tmp_path / "site"), "PATH": path}

    def shell(script):
        options = {"cwd": "clone", "env": environment, "capture_output": True, "text": True}
        done = subprocess.run(["sh", "-ec", script], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    *quick_start, tests = first_block("README.md", "sh").splitlines()
    assert tests.startswith("make test ")
    printed = shell("\n".join(quick_start))
    assert "DEMO" in printed
    assert "\x1b" not in printed
    assert "Result is : VALID" in Path("clone/output/mlperf_log_summary.txt").read_text()
    assert Path("site/bin/rgat-bench").exists()
    assert list(Path("site").rglob("*.jinja"))

    again = shell("python main.py --accuracy")
    assert "Training" not in again
    assert float(again.partition("accuracy=")[2].partition("%")[0]) > 50  # chance is 12.5


@pytest.mark.slow
def test_a_rehearsal_fails_only_the_checks_that_the_tutorial_shows(capsys):
    *_, submit, check = (block.split()[1:] for block in blocks("docs/first-submission.md", "sh"))
    assert main([*submit, "--count", "2000"]) == 0
    capsys.readouterr()
    assert main(check) == 3

    def failures(text):
        """Gives each one's file and first word, which do not depend on the machine."""
        return re.findall(r"^FAIL .*?/([\w.]+): [\d,. ]*([a-z]+)", text, re.M)

    shown = failures(blocks("docs/first-submission.md", "text")[-1])
    assert failures(capsys.readouterr().out) == shown
    assert len(shown) == 4


def test_a_backend_of_your_own_in_under_30_lines(small):
    code = first_block("docs/backends.md", "python")
    Path("mine.py").write_text(code)
    mine, ours = (
        rgat_bench.run(**small, backend=backend, device="cpu", accuracy=True).accuracy_results
        for backend in ("mine:Plain", "fused")
    )
    assert mine == ours
    assert len(code.splitlines()) < 30


def test_the_backend_with_an_option(golden):
    plain, in_pieces, _ = blocks("docs/backends.md", "python")
    Path("mine.py").write_text(plain)
    Path("pieces.py").write_text(in_pieces)
    result = rgat_bench.run(
        **golden.options, backend="pieces:InPieces", piece_size=5, accuracy=True
    )
    assert result.accuracy_results.good == 48


def test_the_example_model_learns_the_example_readers_graph():
    users, names = np.arange(90), {}
    posts, order = np.stack([users, users % 3]), np.random.default_rng(0).permutation(90)
    np.savez("forum.npz", features=np.eye(3)[users % 3], labels=users % 3, order=order, posts=posts)
    for code in blocks("docs/extending.md", "python"):
        exec(code, names)
    dataset = PygDataset(names["read_forum"](Path(), "forum"), Path(), "forum", Preparation())
    trainer = Trainer(names["Summing"], names["Summing"].recipe, dataset)
    trainer.train()
    assert trainer.evaluate(dataset.task.query_nodes) == 1


@pytest.mark.slow
def test_the_readmes_program_needs_nothing_else():
    Path("pasted.py").write_text(first_block("README.md", "python"))
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    printed = subprocess.check_output([sys.executable, "pasted.py"], **options)
    assert printed.splitlines()[-1] == "fused True"


@pytest.mark.slow
def test_the_lines_for_your_own_graph_and_model():
    page = "docs/own-models.md"
    exec(first_block(page, "python").replace("time=10", "time=0.5"), names := names_for(page))
    assert (names["predictor"].backend, names["logits"].shape) == ("fused", (2, 5))


def test_the_fixed_shapes_example():
    names = names_for("docs/fixed-shapes.md")
    exec(first_block("docs/fixed-shapes.md", "python"), names)
    assert names["out"].shape == (60, 2)  # 13 graphs fill the first batch


def test_every_public_name_is_documented():
    api = (ROOT / "docs/api.md").read_text()
    assert not [name for name in rgat_bench.__all__ if f"`{name}" not in api]
