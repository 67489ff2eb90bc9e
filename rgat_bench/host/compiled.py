"""Keeps Numba's compiled code on disk. A cache that is damaged or unwritable costs only time."""

import ast
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from numba import config, njit, types
from numba.core.caching import FunctionCache, IndexDataCacheFile

from rgat_bench.errors import InputError
from rgat_bench.files.folders import cache_folder

_Function = TypeVar("_Function", bound=Callable[..., Any])


def code_in(*files: Path | str) -> bytes:
    """Returns a key that changes with these files' code, but not with comments or layout."""
    return b"".join(_code_key(Path(file)) for file in files)


@cache
def _code_key(file: Path) -> bytes:
    tree = ast.parse(file.read_bytes())
    return hashlib.sha256("".join(map(_without_text, tree.body)).encode()).digest()


def _without_text(statement: ast.stmt) -> str:
    """Leaves out docstrings, which lie only in the bodies of modules, classes and functions."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return ""
    if not isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return ast.dump(statement)
    body = statement.body
    statement.body = []
    return f"{ast.dump(statement)}({''.join(map(_without_text, body))})"


def kept_kernel(*dependencies: bytes, is_brief: bool = False) -> Callable[[_Function], _Function]:
    """Compiles a function that releases the GIL, unless it is too brief to be worth the switch.

    The cache's key covers the function's own file, so `dependencies` is all else that it compiles.
    """

    def decorate(function: _Function) -> _Function:
        return with_cache(njit(nogil=not is_brief)(function), function, *dependencies)

    return decorate


def compile_now(kernel: Any) -> None:
    """Compiles a kept kernel that takes only integers, so that no timed call waits for that."""
    kernel.compile((types.int64,) * kernel.py_func.__code__.co_argcount)


def with_cache(compiler: Any, function: Callable[..., Any], *dependencies: bytes) -> Any:
    """Gives a cache to Numba's dispatcher or callback for `function`, before it compiles."""
    function.__qualname__ += "_" + hashlib.sha256(b"".join(dependencies)).hexdigest()[:12]
    try:
        compiler._cache = _ForgivingCache(function)
    except RuntimeError:  # none of Numba's own folders can be written
        with suppress(RuntimeError, InputError):
            config.CACHE_DIR = str(cache_folder() / "kernels")
            compiler._cache = _ForgivingCache(function)
    return compiler


class _ForgivingCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba's own name and stamp have the function's line and the file's time.
        file = Path(inspect.getfile(function))
        name = f"{file.stem}.{function.__qualname__}.{sys.implementation.cache_tag}"
        self._cache_file = _CheckedFiles(self._cache_path, name, code_in(file))

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged pickle may raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # saving also reads the index, which may still be damaged
            super().save_overload(signature, result)


class _CheckedFiles(IndexDataCacheFile):
    """Adds a checksum of the code and of its key, which names the CPU that the code is for.

    Two hosts that compile at once can choose the same file, so the index alone cannot be trusted.
    """

    def save(self, key: object, data: object) -> None:
        pickled = self._dump(data)
        super().save(key, (self._checksum(key, pickled), pickled))

    def load(self, key: object) -> Any:
        match super().load(key):
            case (bytes(checksum), bytes(pickled)) if checksum == self._checksum(key, pickled):
                return pickle.loads(pickled)
        return None

    def _checksum(self, key: object, pickled: bytes) -> bytes:
        return hashlib.sha256(repr((key, self._source_stamp)).encode() + pickled).digest()
