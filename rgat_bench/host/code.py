"""Digests the code that makes a run, since a version number stays the same between commits."""

import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_FRAMEWORKS = ("torch_geometric", "dgl", "triton")  # the system's description has the others
_CODE_SUFFIXES = (".py", ".so", ".dylib", ".c", ".cc", ".cpp", ".cu", ".h")


def package_digest() -> str:
    return _digest(_PACKAGE.rglob("*.py"))


def code_digest(plugins: Iterable[object]) -> str:
    """Covers this package, the plug-ins' packages, and each loaded module that is not installed.

    The last are what a plug-in or a model's factory imports from the user's own folders.
    """
    files = {*_PACKAGE.rglob("*.py"), *_uninstalled_modules()}
    for plugin in plugins:
        files.update(_files_of(str(getattr(plugin, "__module__", "")).partition(".")[0]))
    versions = []
    for name in _FRAMEWORKS:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return _digest(files, ", ".join(versions))


def _files_of(package: str) -> Iterator[Path]:
    module = sys.modules.get(package)
    if file := getattr(module, "__file__", None):
        yield Path(file)
    for folder in getattr(module, "__path__", ()):
        yield from (file for file in Path(folder).rglob("*") if file.suffix in _CODE_SUFFIXES)


def _uninstalled_modules() -> Iterator[Path]:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not any(map(Path(file).is_relative_to, libraries)):
            yield Path(file)


def _digest(files: Iterable[Path], more: str = "") -> str:
    """Depends on the contents alone, so that a moved checkout is the same code."""
    contents = {hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file()}
    return hashlib.sha256(b"".join(sorted(contents)) + more.encode()).hexdigest()
