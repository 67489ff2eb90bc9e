"""This package as a submission carries it: installable, with its licence and its dependencies."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import rgat_bench
from rgat_bench.harness.result import RunResult
from rgat_bench.progress import log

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
"*" = ["*.jinja"]
"""


def source_files(result: RunResult) -> Iterator[tuple[Path, bytes]]:
    for file in [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.jinja")]:
        yield file.relative_to(PACKAGE.parent), file.read_bytes()
    licence, required = _from_checkout() or _from_installation() or ("", [])
    if not (licence and required):
        log.warning("rgat-bench's licence or dependencies were not found; add them to the source.")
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
    with suppress(OSError, ValueError, SyntaxError):
        project = (PACKAGE.parent / "pyproject.toml").read_text(encoding="utf-8")
        # Python 3.10 has no TOML reader. The name rules out a stray file in site-packages.
        listed = re.search(r"(?ms)^dependencies = (\[.*?^\])", project)
        if listed and f'name = "{_NAME}"' in project.splitlines():
            licence = (PACKAGE.parent / "LICENSE").read_text(encoding="utf-8")
            return licence, ast.literal_eval(listed[1])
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
    name = re.split(r"[^\w.-]", requirement)[0]
    try:
        return f"{name}=={metadata.version(name).partition('+')[0]}"  # PyPI has no +cpu builds
    except metadata.PackageNotFoundError:
        return requirement
