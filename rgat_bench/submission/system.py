"""Builds and validates MLPerf's system description."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from rgat_bench.errors import InputError
from rgat_bench.records.progress import log
from rgat_bench.runtime.folders import read_fields
from rgat_bench.runtime.result import RunResult
from rgat_bench.submission.rounds import CURRENT, Round, Rule

UNKNOWN = "Not detected"
STATUSES = ("available", "preview", "rdi")
# MLPerf requires ECC but has no field for it. Its checker allows fields of our own.
HOST_ECC, ACCELERATOR_ECC = "host_memory_ecc", "accelerator_memory_ecc"
ECC_REMEDY = "a closed Datacenter system needs it, and --system-json corrects a wrong detection"
_SYSTEM_TYPES = ("datacenter", "datacenter,edge", "edge,datacenter")
_UNDETECTED = (
    "cooling",
    "host_memory_configuration",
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
    *("host_memory_capacity", "host_storage_capacity"),
    *("host_networking", "host_network_card_count"),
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
    """Returns every field except the submitter, the division and the system's name."""
    nodes = result.nodes or [result.system]
    device = result.args["device"]

    def each(fact: str, otherwise: str = "N/A") -> str:
        return "; ".join(dict.fromkeys(node.get(fact, otherwise) for node in nodes))

    cores = (int(node["physical_cores"]) // int(node["sockets"]) for node in nodes)
    accelerators = {"cpu": "0"}.get(device) or result.backend.get("accelerators", "1")
    versions = {
        name: each(name) for name in ("python", "numba", "numpy", "cuda") if name in nodes[0]
    }
    return {
        **dict.fromkeys(MAY_BE_EMPTY, ""),
        **dict.fromkeys(_UNDETECTED, UNKNOWN),
        **dict.fromkeys(_UNDETECTED_OF_ACCELERATORS, "N/A" if device == "cpu" else UNKNOWN),
        **ecc_fields(nodes, device),
        "status": "available",
        "system_type": "datacenter",
        "number_of_nodes": str(len(nodes)),
        "host_processor_model_name": each("cpu"),
        "host_processors_per_node": each("sockets"),
        "host_processor_core_count": "; ".join(dict.fromkeys(map(str, cores))),
        "host_processor_caches": each("caches", ""),
        "hw_notes": f"NUMA nodes: {each('numa_nodes', UNKNOWN)}",
        "host_memory_capacity": each("memory"),
        "host_storage_capacity": each("storage"),
        "host_networking": each("network_links", UNKNOWN),
        "host_network_card_count": each("network_cards"),
        "accelerators_per_node": accelerators,
        "accelerator_model_name": UNKNOWN if device == "ipu" else each("gpu"),
        "accelerator_memory_capacity": UNKNOWN if device == "ipu" else each("gpu_memory"),
        "framework": f"rgat-bench {result.version} ({result.runtime}), PyTorch {each('torch')}",
        "operating_system": each("os"),
        "other_software_stack": ", ".join(f"{name} {value}" for name, value in versions.items()),
    }


def ecc_fields(nodes: list[dict[str, str]], device: str | None) -> dict[str, str]:
    """Gives "yes" only if every node has ECC, and "no" if any lacks it."""

    def overall(fact: str) -> str:
        found = {node.get(fact) for node in nodes}
        return "no" if "no" in found else "yes" if found == {"yes"} else UNKNOWN

    accelerator = {} if device == "cpu" else {ACCELERATOR_ECC: overall("gpu_ecc")}
    return {HOST_ECC: overall("ecc")} | accelerator


def read_overrides(file: Path, submitter: str, division: str) -> dict[str, Any]:
    def refuse(problem: str) -> None:
        raise InputError(f"{file} {problem}")

    fields = read_fields(file, refuse)
    eccs = (HOST_ECC, ACCELERATOR_ECC)
    for name in fields.keys() - {*FIELDS, *eccs}:
        if nearest := get_close_matches(name, FIELDS + eccs, n=1, cutoff=0.85):
            log.warning("%s: %r is kept, but the field's name is %r.", file, name, nearest[0])
    # MLPerf's checker takes the number 0 for an empty field.
    fields = {name: str(v) if isinstance(v, int | float) else v for name, v in fields.items()}
    # A template's blank fields do not override detected values.
    fields = {name: v for name, v in fields.items() if v or name not in FIELDS + eccs}
    for name in eccs:
        if fields.get(name, UNKNOWN) not in ("yes", "no", UNKNOWN):
            raise InputError(f"{file}: {name} is {fields[name]!r}; it must be yes or no")
    for problem, rule in field_problems(fields, submitter, division, CURRENT):
        if rule is not Rule.EXCUSED:
            raise InputError(f"{file}: {problem}")
    return fields


def field_problems(
    fields: dict[str, Any], submitter: str | None, division: str | None, mlperf_round: Round
) -> Iterator[tuple[str, Rule]]:
    """Lists invalid values, ignoring missing fields."""
    allowed = {
        "submitter": submitter and [submitter],
        "division": division and [division],
        "status": STATUSES,
        "system_type": _SYSTEM_TYPES,
    }
    other_case = {"division": mlperf_round.dropped(), "system_type": Rule.THEIRS}
    for name, values in allowed.items():
        if not values or name not in fields or (value := fields[name]) in values:
            continue
        rule: Rule | None = Rule.THEIRS
        if str(value).lower() in map(str.lower, values):
            rule = other_case.get(name)
        elif (name, value, division) == ("system_type", "edge", "open"):
            rule = mlperf_round.dropped()
        if rule:
            yield f"{name} is {value!r}; it must be {' or '.join(values)}", rule
    for name in ("number_of_nodes", "accelerators_per_node"):  # v6.1 multiplies them
        count = fields.get(name) or 0
        is_whole = isinstance(count, int | float) or str(count).strip().isdecimal()
        if not (is_whole or mlperf_round.has_first_checker):
            yield f"{name} is {count!r}; it must be a whole number", Rule.THEIRS
    stated = fields.get("is_network")
    is_network = str(stated).lower() == "true"
    if not isinstance(stated, str | None):
        yield f"is_network is {stated!r}; it must be a string", Rule.THEIRS
    elif division in ("closed", "network") and is_network != (division == "network"):
        yield f"is_network is {stated!r} in the {division} division", Rule.THEIRS
