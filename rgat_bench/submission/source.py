"""Packages rgat-bench for a submission: installable, with its licence and its dependencies."""

import json
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import rgat_bench
from rgat_bench.host.versions import checkout_project
from rgat_bench.records.progress import log
from rgat_bench.runtime.result import RunResult

PACKAGE = Path(rgat_bench.__file__).parent
_NAME = "rgat-bench"
_README = """# rgat-bench

The package that made these results, under the licence in `LICENSE`. `requirements.txt` has the
versions that the latest result used, and each result's README.md has its command.

    pip install -r requirements.txt .
"""
_PROJECT = """[build-system]
requires = ["setuptools>=64"]
build-backend = "setuptools.build_meta"

[project]
name = "{name}"
version = "{version}"
dependencies = {dependencies}

[project.scripts]
rgat-bench = "rgat_bench.cli.main:main"

[tool.setuptools.packages.find]
include = ["rgat_bench*"]

[tool.setuptools.package-data]
"*" = ["*.jinja", "*.pyi"]
"""


def source_files(result: RunResult) -> Iterator[tuple[Path, bytes]]:
    for file in (f for kind in ("py", "pyi", "jinja") for f in PACKAGE.rglob(f"*.{kind}")):
        yield file.relative_to(PACKAGE.parent), file.read_bytes()
    licence, required = _from_checkout() or _from_installation() or ("", [])
    if not (licence and required):
        log.warning("rgat-bench's licence or dependencies were not found; add them to the source.")
    required = [str(Requirement(line)) for line in required]  # normalises the spelling
    listed = json.dumps(required, indent=4)
    texts = {
        "README.md": _README,
        "LICENSE": licence,
        "pyproject.toml": _PROJECT.format(name=_NAME, version=result.version, dependencies=listed),
        "requirements.txt": "".join(f"{_pinned(each)}\n" for each in required + _extras(result)),
    }
    yield from ((Path(name), text.encode()) for name, text in texts.items() if text)


def _from_checkout() -> tuple[str, list[str]] | None:
    """A checkout need not be installed, and an editable one's metadata may be stale."""
    licence = PACKAGE.parent / "LICENSE"
    if (project := checkout_project()) and licence.exists():
        return licence.read_text(encoding="utf-8"), project["dependencies"]
    return None


def _from_installation() -> tuple[str, list[str]] | None:
    with suppress(metadata.PackageNotFoundError):
        found = metadata.distribution(_NAME)
        licence = found.read_text("licenses/LICENSE") or found.read_text("LICENSE") or ""
        return licence, [each for each in found.requires or () if "extra ==" not in each]
    return None


def _extras(result: RunResult) -> list[str]:
    ray = ["ray"] if result.args["ray_address"] else []
    return ray + [name for name in ("triton", "dgl") if name in result.backend]


def _pinned(requirement: str) -> str:
    name = (parsed := Requirement(requirement)).name
    marker = parsed.marker
    if marker and not marker.evaluate():  # the run did not use it, even if it can be found
        return requirement
    try:
        return f"{name}=={metadata.version(name).partition('+')[0]}"  # PyPI has no +cpu builds
    except metadata.PackageNotFoundError:
        return requirement
