"""Describes the optimisations that a run used and on which MLCommons has published no ruling."""

import re
from collections.abc import Iterator

from rgat_bench.devices import is_gpu
from rgat_bench.graph.formats import FORMATS
from rgat_bench.runtime.result import RunResult

_REORDERING_BACKENDS = ("fused", "static", "poptorch")
_STOCK_BACKENDS = ("pyg", "dgl")
_REORDERED = (
    "attention vectors folded into the weights; neighbours aggregated before they are projected, "
    "where that is less work; the biases of a node type's relations summed"
)
_SHARED = "neighbours that a batch has in common are computed once"
_INT8_WEIGHTS = (
    "weights quantised to symmetric int8 with a scale for each output, from their own range; "
    "the inputs of each product quantised as they are computed; the classifier stays fp32"
)
_GPU_8_BIT_WEIGHTS = (
    "the first layer's weights quantised to symmetric {} with a scale for each output, from their "
    "own range, and its sums of neighbours as they are computed; all other weights cast to bf16"
)
_BALANCED = (
    "Before the run, each feature column of {} is centred and scaled by values that come from the "
    "table itself, and not from the calibration nodes. The model's first layer undoes that."
)
_LARGEST_STORED = {name: kind.scaled_to for name, kind in FORMATS.items()}
_RANKINGS = {
    "degree": (
        "Rows are ranked by their node's degree over the whole graph. No label, feature or list "
        "of validation seeds is read, but the ranking is not derived from the training set alone."
    ),
    "training": (
        "Rows are ranked by how often the sampler reaches them from up to 65,536 evenly spaced "
        "training seeds, with ties broken by node id. The validation seeds are never read."
    ),
}


def declarations(result: RunResult) -> Iterator[tuple[str, str]]:
    """Yields a title and a description for each optimisation that the run used."""
    if result.runtime in _REORDERING_BACKENDS:
        text = f"The model is rearranged by equivalent algebra: {_REORDERED}."
        yield "Folded attention and reordered products", text
    elif result.runtime not in _STOCK_BACKENDS:
        text = f"`{result.runtime}` is not part of rgat-bench, which cannot say what it changes."
        yield "The backend's own changes", text
    if result.args["sampling"] == "shared":
        yield "Shared neighbours", f"As in the reference, {_SHARED}."
    if scales := row_scales(result):
        yield "A stored scale for each row", scales
    if node_types := result.backend.get("balanced_columns"):
        yield "Balanced columns", _BALANCED.format(node_types)
    if has_fixed_draws(result):
        yield "Fixed draws", draws(result)
    if placed := placement(result):
        yield "Placement of rows", placed


def weight_transformations(result: RunResult) -> list[str]:
    steps, dtype = [], result.args["dtype"]
    if result.runtime in _REORDERING_BACKENDS:
        steps.append(_REORDERED)
    elif result.runtime not in _STOCK_BACKENDS:
        steps.append(f"any that the backend {result.runtime} makes")
    if result.runtime == "fused" and is_gpu(result.args["device"]) and _LARGEST_STORED[dtype]:
        steps.append(_GPU_8_BIT_WEIGHTS.format(dtype))
    elif dtype in FORMATS and dtype != "fp32":  # a plug-in's may be unknown
        steps.append(_INT8_WEIGHTS if dtype == "int8" else f"weights cast to {dtype}")
    return steps + [_SHARED] * (result.args["sampling"] == "shared")


def row_scales(result: RunResult) -> str | None:
    if not (largest := _LARGEST_STORED.get(result.feature_dtype)):
        return None
    return (
        f"Before the run, each feature row is divided by its own largest magnitude over {largest} "
        f"and rounded to {result.feature_dtype}. That scale is stored beside the row in fp32. It "
        "comes from the row itself, and not from the calibration nodes."
    )


def has_fixed_draws(result: RunResult) -> bool:
    """The frameworks' own samplers always draw afresh."""
    is_ours = result.args["sampler"] in ("builtin", "gpu")
    return is_ours and result.args.get("draws", "fixed") == "fixed"


def draws(result: RunResult) -> str:
    if not has_fixed_draws(result):
        return "Neighbours are drawn afresh for each batch, as in the reference."
    return (
        "Neighbours are drawn in the timed run, but a sample's draws do not change from pass to "
        "pass, so the same rows are read again. The reference draws afresh at every call."
    )


def placement(result: RunResult) -> str | None:
    """Describes how rows were ranked for placement on a GPU or shard, if they were."""
    args, uses = result.args, []
    held = re.match(r"([\d,]+) of ([\d,]+) rows on the GPU(s?)", result.backend.get("features", ""))
    if held and held[1] not in ("0", held[2]):
        holder = "The GPUs hold" if held[3] else "The GPU holds"
        uses.append(f"{holder} the {held[1]} highest-ranked of the {held[2]} feature rows.")
    if copied := re.match(r"([1-9][\d,]*) rows copied", result.backend.get("shard", "")):
        uses.append(f"Every GPU holds a copy of the {copied[1]} highest-ranked feature rows.")
    if args.get("shard_features") and args["hot_share"] and not (held and held[3]):
        share = f"{100 * args['hot_share']:g}%"
        uses.append(f"Every shard holds a copy of the highest-ranked {share} of the feature rows.")
    return " ".join([*uses, _RANKINGS[args.get("placement") or "degree"]]) if uses else None
