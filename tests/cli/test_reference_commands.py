"""The commands of the reference's README, with its optional flags filled in."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import PROGRAM


@pytest.mark.dgl
@pytest.mark.parametrize(
    "arguments",
    [
        "--dataset igbh-dgl-tiny --dataset-path igbh/ --profile debug-dgl "
        "--model-path model/RGAT.pt --device cpu --dtype fp32 --scenario SingleStream",
        "--dataset igbh-dgl --dataset-path igbh/ --profile rgat-dgl-full --device cpu "
        "--model-path model/RGAT.pt --scenario Offline",
        "--dataset igbh --dataset-path igbh/ --accuracy --model-path model/ --layout COO",
    ],
)
def test_runs_with_only_the_program_changed(small, arguments):
    for size in ("tiny", "full"):
        shutil.copytree(small["dataset_path"] / "tiny", f"igbh/{size}")
    Path("model").mkdir()
    shutil.copy(small["model_path"], "model")
    Path("user.conf").write_text("*.*.min_duration = 0\n*.*.min_query_count = 200")
    done = subprocess.run([*PROGRAM, *arguments.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(Path("output/results.json").read_text())
    assert (result["runtime"] == "dgl") == ("--profile" in arguments)


@pytest.mark.parametrize("arguments", ["--backend dgl", "--sampler graphbolt"])
@pytest.mark.slow
def test_a_dgl_that_does_not_import_gets_the_command_that_makes_one(arguments):
    Path("dgl.py").write_text("raise FileNotFoundError('Cannot find DGL C++ graphbolt library')")
    environment = os.environ | {"PYTHONPATH": str(Path.cwd())}
    done = subprocess.run(
        [*PROGRAM, *arguments.split()], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 2
    assert "graphbolt library" in done.stderr
    assert "conda env create -f environment-dgl.yml" in done.stderr
