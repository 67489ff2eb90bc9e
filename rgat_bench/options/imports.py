"""Imports what a registry or a user names as `module:name`."""

import pkgutil
from typing import Any

from rgat_bench.errors import InputError


def load_callable(path: str, what: str) -> Any:
    """Returns the class or function at `path`. `what` names it if that fails."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load {what}: {error}") from error
    if not callable(found):
        raise InputError(f"cannot load {what}: {path} does not name a class or a function")
    return found
