"""Reads a tree's JSON files, each of which holds one object."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rgat_bench.errors import InputError, reading
from rgat_bench.settings import read_config


def read_fields(file: Path, on_repeat: Callable[[str], None] | None = None) -> dict[str, Any]:
    """Reads the object. As in MLCommons' checker, a repeated field takes its last value.

    `on_repeat` is called with a message for each value that is overridden.
    """

    def last_values(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        for name, value in pairs:
            if on_repeat and repr(fields[name]) != repr(value):  # NaN differs from itself
                on_repeat(f"gives {name!r} two values")
        return fields

    with reading(file, "JSON"):
        fields = json.loads(read_config(file), object_pairs_hook=last_values)
    if not isinstance(fields, dict):
        raise InputError(f'{file} must hold one JSON object, such as {{"cooling": "Air"}}')
    return fields
