"""Describes how a submission was measured, and declares the optimisations that its run used."""

from collections.abc import Iterator
from pathlib import Path

from rgat_bench.datasets.igbh.sizes import IGBH_SIZES
from rgat_bench.graph.formats import FORMATS
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.official import CHECKPOINT_MD5, SAMPLES, SECONDS
from rgat_bench.records.results import Optimisation
from rgat_bench.runtime.result import RunResult
from rgat_bench.submission.rounds import CURRENT, SEED_NAMES

_SHARED = "As in the reference, neighbours that a batch has in common are computed once."
_UNDECLARED = "The backend `{}` does not declare what it changes."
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
MEASUREMENT_FIELDS = (
    "input_data_types",
    "retraining",
    "starting_weights_filename",
    "weight_data_types",
    "weight_transformations",
)


def declarations(result: RunResult) -> Iterator[tuple[str, str]]:
    """Yields a title and a description for each optimisation that the run used."""
    if result.optimisations is None:
        yield "The backend's own changes", _UNDECLARED.format(result.runtime)
    for each in _of_kind(result, "algebra", "other"):
        yield each.title, each.description
    if result.args["sampling"] == "shared":
        yield "Shared neighbours", _SHARED
    if scales := row_scales(result):
        yield "A stored scale for each row", scales
    if node_types := result.backend.get("balanced_columns"):
        yield "Balanced columns", _BALANCED.format(node_types)
    if has_fixed_draws(result):
        yield "Fixed draws", draws(result)
    if placed := placement(result):
        yield "Placement of rows", placed


def weight_transformations(result: RunResult) -> str:
    changes = [each.description for each in _of_kind(result, "algebra", "weights")]
    if result.optimisations is None:
        changes.append(_UNDECLARED.format(result.runtime))
    if (dtype := result.args["dtype"]) in FORMATS.keys() - {"fp32"} and not _of_kind(
        result, "weights"
    ):
        changes.append(f"Weights are cast to {dtype}.")
    if result.args["sampling"] == "shared":
        changes.append(_SHARED)
    return " ".join(changes) or "none"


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
    if not (uses := [each.description for each in _of_kind(result, "placement")]):
        return None
    return " ".join([*uses, _RANKINGS[result.args.get("placement") or "degree"]])


def _of_kind(result: RunResult, *kinds: str) -> list[Optimisation]:
    return [each for each in result.optimisations or [] if each.kind in kinds]


def measurements(result: RunResult) -> dict[str, str]:
    args, md5 = result.args, result.checkpoint_md5
    name = Path(args["model_path"]).name if args["model_path"] else "the demo's checkpoint"
    weights = f"{name} (md5 {md5})" if md5 else "none: random weights"
    return {
        "input_data_types": result.feature_dtype,
        "retraining": "yes" if md5 and md5 != CHECKPOINT_MD5 else "no",
        "starting_weights_filename": weights,
        "weight_data_types": args["dtype"],
        "weight_transformations": weight_transformations(result),
    }


def effective_conf(result: RunResult, given: Conf) -> Conf:
    """Returns a user.conf that reproduces the run's settings without any flags."""
    used = result.loadgen
    settings = {
        "target_qps": used["target_qps"],
        "min_duration": used["min_duration_ms"],
        "min_query_count": used["min_sample_count"],
        "performance_sample_count_override": used["performance_sample_count"],
        "sample_concatenate_permutation": int(used["sample_concatenate_permutation"]),
    }
    others = {name: value for name, value in given.values.items() if name[2] not in settings}
    return Conf(others | {("rgat", "Offline", key): value for key, value in settings.items()})


def rules_conf() -> Conf:
    rules = dict(zip(SEED_NAMES, CURRENT.seeds, strict=True)) | {
        "performance_sample_count_override": SAMPLES,
        "sample_concatenate_permutation": 1,
        "min_duration": 1000 * SECONDS,
        "min_query_count": SAMPLES,
    }
    return Conf({("rgat", "Offline", key): value for key, value in rules.items()})


def _scoring(result: RunResult) -> str:
    """MLCommons' scorer reads one byte of each response unless it is told their type."""
    size = IGBH_SIZES.get(result.args["dataset"], "full" if result.args["store"] else "tiny")
    return (
        "Each response is a class in int64. To score the untruncated accuracy log with MLCommons' "
        "own script, run this in `graph/R-GAT` of mlcommons/inference:\n\n"
        "    python tools/accuracy_igbh.py --mlperf-accuracy-file mlperf_log_accuracy.json "
        f"--dataset-path igbh --dataset-size {size} --dtype int64 --output-file accuracy.txt\n"
    )


def readme(result: RunResult, command: str) -> str:
    lists = {
        "Departures from the closed division": result.not_submittable,
        "Optimisations to review": [f"**{name}.** {text}" for name, text in declarations(result)],
    }
    return (
        f"# R-GAT, Offline\n\nMeasured with rgat-bench {result.version}, whose source is in "
        f"`{CURRENT.source}/rgat/rgat-bench`.\n\n    {command}\n\n{_scoring(result)}"
    ) + "".join(
        f"\n## {heading}\n\n" + "".join(f"- {item}\n" for item in items)
        for heading, items in lists.items()
        if items
    )
