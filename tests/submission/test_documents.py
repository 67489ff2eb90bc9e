"""What a tree says about a run, and the source that it carries."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rgat_bench.backends.base import FOLDED_ATTENTION
from rgat_bench.backends.placement import ranked_rows
from rgat_bench.records.results import Optimisation
from rgat_bench.runtime.result import own_result
from rgat_bench.submission import documents, source, system
from rgat_bench.submission.measurements import declarations, readme
from tests.support import ROOT

FOLDED, PLACED = "Folded attention and reordered products", "Placement of rows"
PLAIN = {"sampling": "disjoint", "draws": "fresh"}
SOME_ROWS = ranked_rows("The GPU holds", 1000, 5000)


def result(optimisations=(), backend=None, **args):
    """A result that version 0.1.0 wrote, with changes."""
    saved = own_result(ROOT / "tests/formats/1/run")
    changes = {"optimisations": optimisations, "backend": backend or {}, "args": saved.args | args}
    return saved.model_copy(update=changes)


def sections(run):
    return documents.sections(run, system.describe(run))


@pytest.mark.parametrize(
    ("run", "titles"),
    [
        (PLAIN, []),
        ({"optimisations": [FOLDED_ATTENTION]}, [FOLDED, "Shared neighbours", "Fixed draws"]),
        (PLAIN | {"optimisations": None}, ["The backend's own changes"]),
        (PLAIN | {"draws": "fixed", "sampler": "pyg"}, []),
        (PLAIN | {"feature_dtype": "int8"}, ["A stored scale for each row"]),
        (PLAIN | {"backend": {"feature_dtype": "fp8"}}, ["A stored scale for each row"]),
        (PLAIN | {"optimisations": SOME_ROWS}, [PLACED]),
        (PLAIN | {"optimisations": ranked_rows("The GPU holds", 5000, 5000)}, []),
        (PLAIN | {"optimisations": ranked_rows("Every shard holds a copy of", 0, 5000)}, []),
        (PLAIN | {"optimisations": [Optimisation(title="Mine", description="It is.")]}, ["Mine"]),
        (PLAIN | {"draws": "fixed", "sampler": "gpu"}, ["Fixed draws"]),
    ],
)
def test_an_optimisation_is_declared_only_where_it_is_used(run, titles):
    assert [title for title, _ in declarations(result(**run))] == titles
    assert readme(result(**run), "command").count("\n- **") == len(titles)


@pytest.mark.parametrize(
    ("placement", "derivation"), [(None, "degree"), ("training", "65,536 evenly spaced training")]
)
def test_the_architecture_says_how_rows_were_ranked(placement, derivation):
    text = sections(result(SOME_ROWS, device="cuda", placement=placement))["architecture"]
    assert "1,000 highest-ranked of the 5,000" in text
    assert derivation in text


def test_the_documents_have_the_runs_own_figures():
    found = sections(result(feature_dtype="int8", dtype="bf16"))
    assert "over 127" in found["calibration"]
    assert "Weights are cast to bf16" in found["calibration"]
    assert "At 82.7 samples/s, ingress and egress each need 0.0053 Mb/s" in found["bandwidth"]
    assert "fan-outs 15,10." in found["architecture"]


def test_the_documents_say_which_of_a_gpus_products_are_in_8_bits():
    cuda = pytest.importorskip("rgat_bench.backends.fused.cuda.backend")
    declared = [cuda._eight_bit_products("fp8"), *ranked_rows("Every GPU holds a copy of", 9, 50)]
    run = result(declared, {"shard": "9 rows"}, device="cuda", dtype="fp8", shard_features=True)
    found = sections(run)
    assert "The first layer's weights are quantised to symmetric fp8" in found["calibration"]
    assert "in place, from any worker's GPU" in found["architecture"]
    assert "Every GPU holds a copy of the 9 highest-ranked" in found["architecture"]


def test_a_section_is_replaced_and_the_rest_of_its_document_kept():
    text = "# Ours\n\nBERT is calibrated.\n"
    for name, section in [("a", "one\n"), ("a.b", "two\n"), ("a", "three\n"), ("a.b", "two\n")]:
        text = documents.with_section(text, "calibration", name, section)
    assert text == (
        "# Ours\n\nBERT is calibrated.\n\n## R-GAT on a\n\nthree\n\n## R-GAT on a.b\n\ntwo\n"
    )


@pytest.mark.slow
def test_the_source_has_its_licence_and_dependencies_from_a_checkout_and_from_a_wheel():
    files = dict(source.source_files(result()))
    assert files[Path("LICENSE")] == (ROOT / "LICENSE").read_bytes()
    assert b'"torch>=' in files[Path("pyproject.toml")]
    assert b"\ntorch==" in files[Path("requirements.txt")]
    for place, content in files.items():
        ("bundle" / place).parent.mkdir(parents=True, exist_ok=True)
        ("bundle" / place).write_bytes(content)

    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target=site", "./bundle"]
    subprocess.run(pip, check=True)
    Path("site/LICENSE").write_text("another package's stray file")
    shutil.copytree(ROOT / "tests/formats/1/run", "run")
    script = """
from pathlib import Path
from rgat_bench.runtime.result import own_result
from rgat_bench.submission import source

assert source.PACKAGE.parent.name == "site"
for place, content in source.source_files(own_result(Path("run"))):
    if len(place.parts) == 1:
        place.write_bytes(content)
"""
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    for name in ("LICENSE", "pyproject.toml", "requirements.txt"):
        assert Path(name).read_bytes() == files[Path(name)]
