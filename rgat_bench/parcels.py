"""Carries the objects that a program gives in place of names: graphs, modules, ids and classes."""

import os
import pickle
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer
from pydantic_core import CoreSchema, core_schema

from rgat_bench.errors import InputError
from rgat_bench.pickling import copied, pickled


class Parcel:
    """Travels to a run's process and its workers by value, so a notebook's classes work there too.

    It is unpacked on first use, so that a failure is reported like any other bad input.
    """

    def __init__(self, content: object, name: str, packed: bytes | None = None) -> None:
        self._content, self._name, self._packed = content, name, packed

    @classmethod
    def of(cls, value: object) -> object:
        """Wraps an object under its class's name, or its own. Names and paths stay text."""
        if value is None or isinstance(value, str | Parcel):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return cls(value, getattr(value, "__name__", type(value).__name__))

    @property
    def content(self) -> Any:
        if self._packed is not None:
            self._content, self._packed = self.copied_content(), None
        return self._content

    def copied_content(self) -> Any:
        try:
            return pickle.loads(self._packed) if self._packed else copied(self._content)
        except Exception as error:
            raise InputError(f"cannot copy {self}: {error}") from error

    def __reduce__(self) -> tuple[type, tuple]:
        return Parcel, (None, self._name, self._pack())

    def __repr__(self) -> str:
        return self._name

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> CoreSchema:
        return core_schema.is_instance_schema(cls)

    def _pack(self) -> bytes:
        try:
            return self._packed or pickled(self._content)
        except Exception as error:
            raise InputError(f"cannot copy {self}, since it cannot be pickled: {error}") from error


def objects_among(options: Mapping[str, object]) -> list[str]:
    return [name for name, value in options.items() if isinstance(value, Parcel)]


# pydantic 2.5 reads the function's signature, and `str` has none.
NAMED_IN_JSON = PlainSerializer(lambda value: str(value), str, when_used="json-unless-none")
NameOrObject = Annotated[str | Parcel, BeforeValidator(Parcel.of), NAMED_IN_JSON]
