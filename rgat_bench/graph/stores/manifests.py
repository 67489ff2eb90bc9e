"""A store's manifest: JSON that says what the store holds, with a checksum of its own."""

import json
import zlib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from rgat_bench.errors import InputError, reading
from rgat_bench.files.disk import write_atomically

_PLAIN_FORMAT, _EXTENDED_FORMAT = 1, 2
MANIFEST = "manifest.json"
_Manifest = TypeVar("_Manifest", bound=BaseModel)


class DamagedManifestError(InputError):
    pass


def write_manifest(folder: Path, manifest: BaseModel, is_extended: bool) -> None:
    """A release that would overlook balanced columns or edges' data must refuse such a store."""
    number = _EXTENDED_FORMAT if is_extended else _PLAIN_FORMAT
    entries = {"format": number} | manifest.model_dump(mode="json")
    text = json.dumps(entries | {"checksum": _checksum(entries)}, indent=1)
    write_atomically(folder / MANIFEST, text)


def read_manifest(folder: Path, kind: type[_Manifest]) -> _Manifest:
    with reading(file := folder / MANIFEST, "a store's manifest"):
        content = file.read_bytes()
    try:
        entries = json.loads(content)
        if entries["format"] > _EXTENDED_FORMAT:
            raise InputError(f"{file} has format {entries['format']}: upgrade rgat-bench")
        stated = entries.pop("checksum", None)  # the first release wrote none
        if stated in (None, _checksum(entries)):
            return kind.model_validate(entries)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise DamagedManifestError(f"{file} is damaged")


def _checksum(entries: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(entries, sort_keys=True).encode())
