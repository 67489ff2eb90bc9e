"""Writes the documents that MLPerf requires, each with one section per system in the tree."""

import re
from typing import Any

from rgat_bench.runtime.result import RunResult
from rgat_bench.submission import measurements
from rgat_bench.submission.system import ACCELERATOR_ECC, HOST_ECC

_BITS_PER_SAMPLE = 64  # a query is a sample's index, and a response is an int64 class


def sections(result: RunResult, fields: dict[str, Any]) -> dict[str, str]:
    """Returns this system's part of each document, by the document's name."""
    return {
        "calibration": _calibration(result),
        "bandwidth": _bandwidth(result, fields),
        "architecture": _architecture(result, fields),
    }


def with_section(document: str, name: str, system: str, text: str) -> str:
    """Adds or replaces one system's section, and leaves all else that the submitter wrote."""
    heading = f"## R-GAT on {system}"
    section = f"{heading}\n\n{text}"
    document = document or f"# {name.title()}\n"
    earlier = re.search(rf"(?ms)^{re.escape(heading)}$.*?(?=^##? |\Z)", document)
    if not earlier:
        return f"{document.rstrip()}\n\n{section}"
    rest = document[earlier.end() :]
    return document[: earlier.start()] + section + (f"\n{rest}" if rest else "")


def _calibration(result: RunResult) -> str:
    changes = measurements.weight_transformations(result).rstrip(".")
    scales = measurements.row_scales(result) or "They have no scales."
    return "rgat-bench uses no calibration data.\n\n" + _bullets(
        f"Products are computed in {result.args['dtype']}. Transformations: {changes}.",
        f"Features are stored in {result.feature_dtype}. {scales}",
    )


def _bandwidth(result: RunResult, fields: dict[str, Any]) -> str:
    assert result.performance
    rate = result.performance.samples_per_second
    return (
        "The graph and its features are part of the system, so a query carries only a sample's "
        "index and a response only its class: 8 bytes each.\n\n"
    ) + _bullets(
        f"At {rate:,.1f} samples/s, ingress and egress each need "
        f"{rate * _BITS_PER_SAMPLE / 1e6:,.3g} Mb/s.",
        f"Network: {fields['host_networking']}.",
        f"Network cards: {fields['host_network_card_count']}.",
        f"Topology: {fields['host_networking_topology']}.",
        "shard" in result.backend and f"The first shard of features: {result.backend['shard']}.",
    )


def _architecture(result: RunResult, fields: dict[str, Any]) -> str:
    hardware = _bullets(
        f"Nodes: {fields['number_of_nodes']}.",
        f"Processors in a node: {fields['host_processors_per_node']} x "
        f"{fields['host_processor_model_name']}.",
        f"Memory in a node: {fields['host_memory_capacity']}. ECC: {fields[HOST_ECC]}.",
        result.args["device"] != "cpu"
        and f"Accelerators in a node: {fields['accelerators_per_node']} x "
        f"{fields['accelerator_model_name']}, {fields['accelerator_memory_capacity']}. "
        f"ECC: {fields[ACCELERATOR_ECC]}. Host link: {fields['accelerator_host_interconnect']}.",
        f"Network: {fields['host_networking']}. See bandwidth.md for what the run needs.",
    )
    steps = "".join(f"{n}. {step}\n" for n, step in enumerate(_data_path(result), start=1))
    return f"{hardware}\nA sample takes this path, all of which is timed:\n\n{steps}"


def _data_path(result: RunResult) -> list[str]:
    args, backend = result.args, result.backend
    batches = f"LoadGen's samples are cut, in order, into batches of {args['max_batchsize']:,}."
    if workers := backend.get("workers"):
        way = "through Ray" if args["ray_address"] else "on the same machine"
        batches += f" Each goes to the first free worker of {workers}, {way}."
    fanouts = ",".join(map(str, args["fanouts"]))
    graph = f" The graph is {backend['graph']}." if "graph" in backend else ""
    sampling = f"The {args['sampler']} sampler draws each batch's subgraph, at fan-outs {fanouts}."
    fetching = f"The subgraph's feature rows are read in {result.feature_dtype}, {_source(result)}."
    return [
        batches,
        f"{sampling} {measurements.draws(result)}{graph}",
        f"{fetching} {measurements.placement(result) or ''}".rstrip(),
        f"The {result.runtime} backend computes the model on {args['device']} in {args['dtype']}.",
        "The host gives each sample's class to LoadGen.",
    ]


def _source(result: RunResult) -> str:
    args = result.args
    if args.get("shard_features") and not args["ray_address"]:
        return f"in place, from any worker's GPU or from the host ({result.backend['shard']})"
    if args.get("shard_features"):
        return "from the worker's own shard in host memory, or from another shard through Ray"
    host = "memory-mapped files"
    if args["store"] or args["in_memory"]:
        host = "shared host memory" if args["store"] else "host memory"
    if on_gpu := result.backend.get("features"):
        return f"from the GPU's memory ({on_gpu}) or else from {host}"
    return f"from {host}"


def _bullets(*lines: str | bool) -> str:
    return "".join(f"- {line}\n" for line in lines if line)
