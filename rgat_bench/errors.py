"""Defines the errors that are shown to the user as a message, without a traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_QUOTED = 80


class InputError(Exception):
    """A setting or file cannot be used. Nothing has been run."""


class KernelError(InputError):
    """A backend's kernels cannot be used on this GPU, where `pyg` may still run."""


class RunError(Exception):
    """A run started and could not finish. It has left no result in its output folder."""


def explained(error: BaseException) -> InputError | RunError:
    """Wraps an unexpected error in a one-line `RunError` that says where it was raised."""
    if isinstance(error, InputError | RunError):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    return RunError(f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})")


def quoted(text: object) -> str:
    """Quotes a sender's text in a message, which must stay short whatever was sent."""
    return ascii(text)[:_MAX_QUOTED]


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
