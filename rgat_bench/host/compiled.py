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

from numba import njit, types
from numba.core import caching

from rgat_bench.host.kernel_folders import folder_to_save, folders_to_load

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
    with suppress(RuntimeError):  # NUMBA_CACHE_LOCATOR_CLASSES may name only locators that refuse
        compiler._cache = _ForgivingCache(function)
    return compiler


class _Locator(caching._SourceFileBackedLocatorMixin, caching._CacheLocator):
    """Leaves the choice of folders to `_Folders`. Numba's locators refuse a read-only one."""

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        self._py_file = file
        self._lineno = function.__code__.co_firstlineno

    def get_cache_path(self) -> str:
        return ""

    def ensure_cache_path(self) -> None:
        pass


class _Results(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _ForgivingCache(caching.FunctionCache):
    _impl_class = _Results

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Folders(function)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)


class _Folders:
    """Loads a function's code from any folder that has it, and saves to one that can be written."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # Numba's own name and stamp have the function's line and the file's time.
        self._source = Path(inspect.getfile(function))
        self._name = f"{self._source.stem}.{function.__qualname__}.{sys.implementation.cache_tag}"
        self._stamp = code_in(self._source)

    def load(self, key: object) -> Any:
        for folder in folders_to_load(self._source):
            with suppress(Exception):  # a damaged pickle may raise anything
                if (data := self._files(folder).load(key)) is not None:
                    return data
        return None

    def save(self, key: object, data: object) -> None:
        if folder := folder_to_save(self._source):
            folder.mkdir(parents=True, exist_ok=True)
            self._files(folder).save(key, data)

    def flush(self) -> None:
        if (folder := folder_to_save(self._source)) and folder.is_dir():
            self._files(folder).flush()

    def _files(self, folder: Path) -> "_CheckedFiles":
        return _CheckedFiles(str(folder), self._name, self._stamp)


class _CheckedFiles(caching.IndexDataCacheFile):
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

    def _load_index(self) -> Any:
        with suppress(Exception):  # a damaged index counts as empty, so that saving replaces it
            return super()._load_index()
        return {}

    def _checksum(self, key: object, pickled: bytes) -> bytes:
        return hashlib.sha256(repr((key, self._source_stamp)).encode() + pickled).digest()
