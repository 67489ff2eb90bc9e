"""The closed division from end to end, with a small graph standing in for IGBH-full."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rgat_bench import IGBH, InputError, submit
from rgat_bench.files.disk import md5_of
from rgat_bench.models.checkpoint import load_checkpoint
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.submission import submitting
from rgat_bench.submission.inputs import Inputs
from tests.support import PROGRAM, ROOT, flags, save_as_tuned

PAPERS, SAMPLES, UNSURE = 2000, 1000, 6
TREE = Path("out/closed/Example")
# Forking each run saves importing torch four more times.
FORKING = """
from rgat_bench.cli.main import main
from rgat_bench.host import isolation
from tests import forked

isolation.subprocess = forked
raise SystemExit(main())
"""


def validation_papers(small):
    """Draws change only the few unsure answers, so TEST01's fallback cannot fail by chance."""
    dataset = IGBH(small["dataset_path"])
    subgraph = NeighbourSampler(dataset.graph, "paper").sample(np.arange(PAPERS))
    rows = {n: dataset.features[n].read(torch.from_numpy(ids)) for n, ids in subgraph.nodes.items()}
    model = load_checkpoint(small["model_path"]).model_for(dataset.schema, dataset.task.class_count)
    with torch.no_grad():
        best = model(subgraph, rows, "paper").topk(2).values
    by_margin = (best[:, 0] - best[:, 1]).argsort()
    return torch.cat([by_margin[:UNSURE], by_margin[UNSURE - SAMPLES :]])


def stand_in_for_igbh(small):
    """Returns the environment in which a copy of `small` is official."""
    processed = shutil.copytree(small["dataset_path"], Path("igbh")) / "tiny/processed"
    (processed / "generated.json").unlink()
    torch.save(validation_papers(small), processed / "val_idx.pt")
    official = {"FULL_PAPERS": PAPERS, "SAMPLES": SAMPLES, "SECONDS": 1}
    official["CHECKPOINT_MD5"] = md5_of(small["model_path"])
    Path("user.conf").write_text(
        f"*.*.min_duration = 1000\n*.*.min_query_count = {SAMPLES}\n*.*.target_qps = 1000\n"
    )
    path = os.pathsep.join(map(str, [ROOT / "tests/submission/stand_in", ROOT]))
    return os.environ | {"OFFICIAL_STAND_IN": json.dumps(official), "PYTHONPATH": path}


@pytest.mark.slow
def test_a_closed_submission_passes_every_check(small):
    environment = stand_in_for_igbh(small)
    Path("system.json").write_text('{"host_memory_ecc": "yes"}')
    options = small | {"dataset_path": "igbh", "submitter": "Example", "system": "box"}
    options |= {"backend": "paced:Paced", "device": "cpu", "threads": 1, "max_batchsize": 500}
    options |= {"system_json": "system.json", "output": "out"}
    submit_command = [sys.executable, "-c", FORKING, "submit", *flags(options)]
    for command in (submit_command, [*PROGRAM, "check", "out"]):
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        notes = [line for line in done.stdout.splitlines() if line.startswith("note")]
        expected = "is truncated", "not detected", "lacks the code of paced:Paced"
        assert all(any(text in line for text in expected) for line in notes), notes
        assert "the host's memory has ECC" in done.stdout

    for file in Path("out/runs").rglob("results.json"):
        run = json.loads(file.read_text())
        assert (run["args"]["draws"], run["not_submittable"]) == ("fresh", [])
    readme = (TREE / "results/box/rgat/Offline/README.md").read_text()
    assert "--draws fresh" in readme
    assert "Departures" not in readme
    assert "Fixed draws" not in readme
    assert "drawn afresh" in (TREE / "documentation/architecture.md").read_text()
    assert "## R-GAT on box" in (TREE / "documentation/calibration.md").read_text()


def test_fixed_draws_are_refused(small):
    with pytest.raises(InputError, match="needs `draws` fresh"):
        submit(**small, submitter="Example", draws="fixed")


def test_tuned_draws_give_way_and_memory_without_ecc_is_refused_before_any_run(small, monkeypatch):
    def without_ecc(run, closed):
        assert (run.sampling.draws, closed) == ("fresh", True)
        return Inputs({}, None, {}, [], {"ecc": "no"})

    save_as_tuned(small | {"draws": "fixed"})
    monkeypatch.setattr(submitting, "checked_inputs", without_ecc)
    with pytest.raises(InputError, match="has no ECC"):
        submit(submitter="Example", tuned=".")
    assert not Path("output").exists()
