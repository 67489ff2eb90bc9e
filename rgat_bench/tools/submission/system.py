"""MLPerf's description of a system."""

import json
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from rgat_bench.errors import InputError, reading
from rgat_bench.harness.result import RunResult
from rgat_bench.progress import log
from rgat_bench.settings import read_config

UNKNOWN = "Not detected"
STATUSES = ("available", "preview", "rdi")
_UNDETECTED = (
    "cooling",
    "host_memory_configuration",
    "host_networking",
    "host_networking_topology",
    "host_storage_type",
)
_UNDETECTED_OF_ACCELERATORS = (
    "accelerator_host_interconnect",
    "accelerator_interconnect",
    "accelerator_memory_configuration",
)
MAY_BE_EMPTY = (
    "accelerator_frequency",
    "accelerator_interconnect_topology",
    "accelerator_on-chip_memories",
    "host_processor_caches",
    "host_processor_frequency",
    "host_processor_interconnect",
    "hw_notes",
    "sw_notes",
    "system_type_detail",
)
FIELDS = (
    *("submitter", "division", "status", "system_name", "system_type", "number_of_nodes"),
    *("host_processor_model_name", "host_processors_per_node", "host_processor_core_count"),
    *("host_memory_capacity", "host_storage_capacity", "host_network_card_count"),
    *("accelerators_per_node", "accelerator_model_name", "accelerator_memory_capacity"),
    *("framework", "operating_system", "other_software_stack"),
    *_UNDETECTED,
    *_UNDETECTED_OF_ACCELERATORS,
    *MAY_BE_EMPTY,
)


def default_name(system: dict[str, str]) -> str:
    hardware = re.sub(r"\((R|TM)\)|@.*", "", system.get("gpu", system["cpu"]))
    return "_".join(re.findall(r"[A-Za-z0-9]+", hardware)) or "system"


def describe(result: RunResult) -> dict[str, Any]:
    """All but the submitter, the division and the name."""
    nodes, device = result.nodes or [result.system], result.args["device"]

    def each(fact: str) -> str:
        return "; ".join(dict.fromkeys(node.get(fact, "N/A") for node in nodes))

    cores = (int(node["physical_cores"]) // int(node["sockets"]) for node in nodes)
    accelerators = {"cpu": "0"}.get(device) or result.backend.get("accelerators", "1")
    versions = {
        name: each(name) for name in ("python", "numba", "numpy", "cuda") if name in nodes[0]
    }
    return {
        **dict.fromkeys(MAY_BE_EMPTY, ""),
        **dict.fromkeys(_UNDETECTED, UNKNOWN),
        **dict.fromkeys(_UNDETECTED_OF_ACCELERATORS, "N/A" if device == "cpu" else UNKNOWN),
        "status": "available",
        "system_type": "datacenter",
        "number_of_nodes": str(len(nodes)),
        "host_processor_model_name": each("cpu"),
        "host_processors_per_node": each("sockets"),
        "host_processor_core_count": "; ".join(dict.fromkeys(map(str, cores))),
        "host_memory_capacity": each("memory"),
        "host_storage_capacity": each("storage"),
        "host_network_card_count": each("network_cards"),
        "accelerators_per_node": accelerators,
        "accelerator_model_name": UNKNOWN if device == "ipu" else each("gpu"),
        "accelerator_memory_capacity": UNKNOWN if device == "ipu" else each("gpu_memory"),
        "framework": f"rgat-bench {result.version} ({result.runtime}), PyTorch {each('torch')}",
        "operating_system": each("os"),
        "other_software_stack": ", ".join(f"{name} {value}" for name, value in versions.items()),
    }


def read_fields(file: Path) -> dict[str, Any]:
    """A JSON object, such as a system description or measurements.json."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        for name, value in pairs:
            if repr(fields[name]) != repr(value):  # NaN differs from itself
                raise InputError(f"{file} gives {name!r} two values")
        return fields

    with reading(file, "JSON"):
        fields = json.loads(read_config(file), object_pairs_hook=unique)
    if not isinstance(fields, dict):
        raise InputError(f'{file} must hold one JSON object, such as {{"cooling": "Air"}}')
    return fields


def read_overrides(file: Path, submitter: str, division: str) -> dict[str, Any]:
    fields = read_fields(file)
    for name in fields.keys() - FIELDS:
        if nearest := get_close_matches(name, FIELDS, n=1, cutoff=0.85):
            log.warning("%s: %r is kept, but MLPerf's field is %r.", file, name, nearest[0])
    # MLPerf's checker takes the number 0 for an empty field.
    fields = {name: str(v) if isinstance(v, int | float) else v for name, v in fields.items()}
    # A template's blank fields leave what was detected.
    fields = {name: v for name, v in fields.items() if v or name not in FIELDS}
    if problems := field_problems(fields, submitter, division):
        raise InputError(f"{file}: {problems[0]}")
    return fields


def field_problems(
    fields: dict[str, Any], submitter: str | None, division: str | None
) -> list[str]:
    """Of the fields that are there."""
    allowed = {
        "submitter": submitter and [submitter],
        "division": division and [division],
        "status": STATUSES,
        "system_type": ["datacenter", "datacenter,edge", "edge,datacenter"],
    }
    return [
        f"{name} is {fields[name]!r}; it must be {' or '.join(values)}"
        for name, values in allowed.items()
        if values and name in fields and str(fields[name]).lower() not in map(str.lower, values)
    ]
