"""What each job other than a run can be told. Importing this is cheap, for `--help`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from rgat_bench.datasets.generated.recipe import GraphRecipe
from rgat_bench.datasets.registry import (
    SPLIT_SEED,
    VALIDATION_FRACTION,
    DataSettings,
    IgbhSize,
    LabelSettings,
)
from rgat_bench.errors import InputError
from rgat_bench.harness.settings import (
    BackendSettings,
    BatchSize,
    Dtype,
    LoadSettings,
    ModelName,
    ScaleSettings,
)
from rgat_bench.models.defaults import DEFAULTS, stated_default
from rgat_bench.settings import Fanouts, Listed, Paths, Seed, Settings, operand, option


def _folder_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise InputError(f"{name!r} cannot name a folder: use letters, digits and . _ + -")
    return name


_FolderName = Annotated[str, AfterValidator(_folder_name)]


def _by_model(name: str, description: str) -> Any:
    return option(None, f"{description} {stated_default(name)}")


class GenerateSettings(GraphRecipe):
    output: Path = option(..., "the folder to give as --dataset-path afterwards")
    preset: Literal["benchmark", "demo"] = option("benchmark", "the graph that other flags change")


class TrainSettings(DataSettings):
    output: Path = option(..., "the checkpoint to write")
    model_name: ModelName = option("rgat", "the model")
    hidden: PositiveInt | None = _by_model("hidden", "the width of each layer")
    heads: PositiveInt | None = option(
        None, f"R-GAT's attention heads (default: {DEFAULTS['rgat'].heads})"
    )
    fanouts: Fanouts | None = _by_model("fanouts", "edges drawn at each hop, one for each layer")
    eval_fanouts: Fanouts | None = option(None, "for validation and the test (default: --fanouts)")
    epochs: PositiveInt | None = _by_model("epochs", "passes over the nodes")
    batch_size: PositiveInt | None = _by_model("batch_size", "seeds a step")
    learning_rate: PositiveFloat | None = _by_model("learning_rate", "Adam's")
    weight_decay: NonNegativeFloat | None = _by_model("weight_decay", "Adam's")
    sampler: Literal["builtin", "graphbolt"] = option("builtin", "the loader")
    device: Literal["cpu", "cuda", "gpu"] | None = option(None, "default: cuda if there is a GPU")
    seed: Seed = option(0, "for the weights, the order and the sampler")


class AccuracySettings(LabelSettings):
    mlperf_accuracy_file: Path = option(..., "LoadGen's mlperf_log_accuracy.json")
    dataset_size: IgbhSize | None = option(None, "another way to name an IGBH dataset")
    output_file: Path | None = option(None, "default: accuracy.txt beside the log")
    dtype: Literal["uint8", "float32", "int32", "int64"] | None = option(
        None, "the responses' type (default: read from the log)"
    )


class BenchSettings(ScaleSettings):
    backends: Listed[str] = option(("fused", "pyg"), "the last is the baseline, without --command")
    dtypes: Listed[Dtype] = option(("fp32",), "fp32, bf16, fp16, int8")
    batch_sizes: Listed[BatchSize] = option((256, 1024), "for Offline")
    scenario: Literal["Offline", "SingleStream"] = option("Offline", "LoadGen's scenario")
    repeats: PositiveInt = option(3, "rounds, each running every configuration once")
    time: PositiveFloat = option(10.0, "about how many seconds each run lasts")
    command: str | None = option(
        None,
        "another harness to run as the baseline; {batch}, {scenario}, {user_conf} and {output} "
        "are filled in, and it must write LoadGen's logs in {output}",
    )
    output: Path = option(Path("output/bench"), "the folder for bench.json")


class TuneSettings(BackendSettings):
    budget: PositiveFloat = option(120.0, "seconds to spend, after any preparing and compiling")
    memory_limit: PositiveFloat | None = option(
        None, "the most GB of private memory that a run may use (default: what is free)"
    )
    output: Path = option(Path("output/tuned"), "the folder to give as --tuned afterwards")


class DownloadSettings(Settings):
    what: Literal["tiny", "small", "medium", "large", "full", "checkpoint", "cora"] = operand(
        ..., "a size of IGBH, MLCommons' RGAT.pt, or Cora"
    )
    output: Path = option(..., "the folder to give as --dataset-path afterwards")
    mirrors: Listed[str] | None = option(None, "addresses to use instead of the publishers'")


class SplitSettings(Settings):
    path: Path = option(..., "IGBH's folder")
    dataset_size: IgbhSize = option("full", "which size to split")
    random_seed: Seed = option(SPLIT_SEED, "MLPerf's is the default")
    num_classes: int = option(2983, "2983 or 19; in full, fewer papers have the first")
    validation_frac: Annotated[float, Field(gt=0, le=0.4)] = option(
        VALIDATION_FRACTION, "of the labelled papers"
    )
    calibration: bool = option(False, "also write calibration.txt")
    output: Path | None = option(None, "default: the processed folder, where runs look")


class PrepareSettings(DataSettings):
    memory_limit: Annotated[float, Field(ge=0.5)] = option(
        2.0, "the most GB of private memory to use"
    )


class StoreSettings(DataSettings):
    action: Literal["publish", "list", "drop"] = operand("list", "what to do")
    name: str | None = operand(None, "what --store will call it")


class DoctorSettings(DataSettings):
    model_path: Path | None = option(None, "a checkpoint to check")


class ComplianceSettings(LoadSettings):
    tests: Listed[Literal["TEST01", "TEST04"]] = option(
        ("TEST01", "TEST04"), "MLPerf requires only TEST01 of R-GAT"
    )
    output: Path = option(Path("output/compliance"), "the folder for the runs and their verdicts")


class SubmitSettings(LoadSettings):
    submitter: _FolderName = option(..., "your organisation, as MLCommons knows it")
    division: Literal["closed", "open"] = option("closed", "closed allows no departure at all")
    system: _FolderName | None = option(None, "the system's folder name (default: its hardware)")
    system_json: Path | None = option(None, "fields to add to the system description, or replace")
    output: Path = option(Path("output/submission"), "the folder for the tree, and for whole logs")


class CheckSettings(Settings):
    path: Path = operand(..., "a run's folder, a result's folder or a submission tree")
    round: str | None = option(
        None, "such as v6.1 (default: the current one for a tree, and otherwise the seeds' own)"
    )


class ReportSettings(Settings):
    paths: Paths = operand(..., "folders of runs, results, trees, bench or tune")
    output: Path = option(Path("output/report"), "the folder for report.html and report.md")
