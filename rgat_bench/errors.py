"""The errors whose message alone tells the user what happened."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A setting or file that cannot be used. Nothing has been run."""


class RunError(Exception):
    """A run that started and could not finish. It has left no result."""


@contextmanager
def reading(file: object, expected: str) -> Iterator[None]:
    """Turns whatever a parser raises on a missing or malformed file into one clear message."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}") from error
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"{file} is not {expected}: {cause}") from error


@contextmanager
def writing(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
