"""Compares the installed libraries with the bounds that rgat-bench declares."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from rgat_bench.records.results import Check

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_NAME = "rgat-bench"
_PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def version_checks() -> Iterator[Check]:
    """Yields a check for each library that is missing or too old, or else one that passes."""
    try:
        faults = [fault for declared in _requirements() if (fault := _fault(*declared))]
    except metadata.PackageNotFoundError:
        faults = [Check("versions", None, f"not checked, since {_NAME} is not installed")]
    yield from faults or [Check("versions", True, f"every library is as new as {_NAME} needs")]


def install_command(*names: str) -> str:
    """Names the libraries themselves, since rgat-bench and so its extras are not on PyPI."""
    bounds = {}
    with suppress(metadata.PackageNotFoundError):
        bounds = {requirement.name: requirement.specifier for requirement, _ in _requirements()}
    packages = (name.replace("_", "-") for name in names)
    return shlex.join(["pip", "install", *(f"{name}{bounds.get(name, '')}" for name in packages)])


def _fault(requirement: Requirement, is_extra: bool) -> Check | None:
    name = requirement.name
    remedy = f"`{install_command(requirement.name)}`"
    try:
        installed = metadata.version(name)
        # A vendor's build, such as torch 2.3.0a0+git, counts as its release.
        if requirement.specifier.contains(Version(installed).base_version):
            return None
    except metadata.PackageNotFoundError:
        return None if is_extra else Check(name, False, f"not installed; run {remedy}")
    except InvalidVersion:
        return Check(name, None, f"cannot compare {installed} with {requirement.specifier}")
    if is_extra:  # an old one stops only the runs that ask for it
        return Check(name, None, f"{installed} is too old; before using it, run {remedy}")
    return Check(name, False, f"{installed} is too old; run {remedy}")


def _requirements() -> Iterator[tuple[Requirement, bool]]:
    """Yields each requirement that applies here, and whether it belongs to an extra."""
    lines, extras = _declared()
    for requirement in map(Requirement, lines):
        marker = requirement.marker
        if not marker or marker.evaluate({"extra": ""}):
            yield requirement, False
        elif any(marker.evaluate({"extra": extra}) for extra in extras):
            yield requirement, True


def checkout_project() -> dict[str, Any] | None:
    """Reads a checkout's pyproject.toml, since an editable install's metadata may be stale."""
    text = _PYPROJECT.read_text(encoding="utf-8") if _PYPROJECT.is_file() else ""
    project = tomllib.loads(text).get("project", {})
    return project if project.get("name") == _NAME else None  # not a stray file in site-packages


def _declared() -> tuple[list[str], list[str]]:
    """Returns the requirements and the extras' names."""
    if not (project := checkout_project()):
        names = metadata.metadata(_NAME).get_all("Provides-Extra")
        return metadata.requires(_NAME) or [], names or []
    extras = project.get("optional-dependencies", {})
    optional = [
        f"{line} {'and' if ';' in line else ';'} extra == '{extra}'"
        for extra, lines in extras.items()
        for line in lines
    ]
    return project["dependencies"] + optional, list(extras)
