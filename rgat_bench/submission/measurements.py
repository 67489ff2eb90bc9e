"""Describes how a submission was measured, using only the run's own results."""

from pathlib import Path

from rgat_bench.harness.conf import Conf
from rgat_bench.harness.official import CHECKPOINT_MD5, SAMPLES, SECONDS
from rgat_bench.runtime.result import RunResult
from rgat_bench.submission.declarations import declarations, weight_transformations
from rgat_bench.submission.rounds import CURRENT, SEED_NAMES

MEASUREMENT_FIELDS = (
    "input_data_types",
    "retraining",
    "starting_weights_filename",
    "weight_data_types",
    "weight_transformations",
)


def measurements(result: RunResult) -> dict[str, str]:
    args, md5 = result.args, result.checkpoint_md5
    weights = f"{Path(args['model_path']).name} (md5 {md5})" if md5 else "none: random weights"
    return {
        "input_data_types": result.feature_dtype,
        "retraining": "yes" if md5 and md5 != CHECKPOINT_MD5 else "no",
        "starting_weights_filename": weights,
        "weight_data_types": args["dtype"],
        "weight_transformations": "; ".join(weight_transformations(result)) or "none",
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


def readme(result: RunResult, command: str) -> str:
    lists = {
        "Departures from the closed division": result.not_submittable,
        "Optimisations to review": [f"**{name}.** {text}" for name, text in declarations(result)],
    }
    return (
        f"# R-GAT, Offline\n\nMeasured with rgat-bench {result.version}, whose source is in "
        f"`{CURRENT.source}/rgat/rgat-bench`.\n\n    {command}\n"
    ) + "".join(
        f"\n## {heading}\n\n" + "".join(f"- {item}\n" for item in items)
        for heading, items in lists.items()
        if items
    )
