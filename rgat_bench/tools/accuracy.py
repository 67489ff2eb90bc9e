"""The `accuracy` command."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from rgat_bench.datasets.igbh.sizes import IGBH_SIZES, IgbhSize
from rgat_bench.datasets.registry import (
    OF_THE_TASK,
    DataSettings,
    IdSettings,
    LabelSettings,
    LinkSettings,
    TaskSettings,
)
from rgat_bench.errors import InputError
from rgat_bench.files.disk import require_no_input
from rgat_bench.harness.accuracy_log import ACCURACY_TEXT
from rgat_bench.harness.result import Score
from rgat_bench.host.isolation import call_isolated
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import BatchSize, Settings, option
from rgat_bench.runtime.result import RESULTS_FILE, own_result


class AccuracySettings(Settings):
    labels: LabelSettings
    ids: IdSettings
    links: LinkSettings
    recommend: BatchSize | None = option(None, "each response has this many recommended targets")
    mlperf_accuracy_file: Path = option(..., "LoadGen's mlperf_log_accuracy.json")
    dataset_size: IgbhSize | None = option(None, "another way to name an IGBH dataset")
    output_file: Path | None = option(None, "default: accuracy.txt beside the log")
    dtype: Literal["uint8", "float32", "int32", "int64"] | None = option(
        None, "the responses' type (default: read from the log)"
    )
    outputs: PositiveInt | None = option(
        None,
        "each response has this many float32 outputs (default: as the run's results.json says)",
    )


@takes_options(AccuracySettings, "mlperf_accuracy_file")
def accuracy(**options: Any) -> Score:
    """Scores any harness's accuracy log and writes `accuracy.txt`."""
    settings = AccuracySettings.of(options)
    data = DataSettings.of(settings.labels.given())
    if settings.dataset_size:
        name = next(name for name, size in IGBH_SIZES.items() if size == settings.dataset_size)
        if IGBH_SIZES.get(str(data.dataset or name)) != settings.dataset_size:
            raise InputError(f"--dataset-size {settings.dataset_size} is not {data.dataset}")
        data = data.model_copy(update={"dataset": name})
    log_file = settings.mlperf_accuracy_file
    text_file = settings.output_file or log_file.with_name(ACCURACY_TEXT)
    require_no_input(text_file, "--output-file", log_file)
    run = own_result(log_file.parent)
    if not (data.names_data or (run and run.demo)):
        raise InputError("give the dataset that the log answers for, with --dataset-path")
    graph = run.graph if run and run.graph and run.graph.is_users else None
    classes = graph.classes if graph else run.args["num_classes"] if run else None
    if graph and run and not data.task:
        data = data.model_copy(update={"task": run.args.get("task")})
    if run and not data.metric:
        data = data.model_copy(update={"metric": run.args.get("metric")})
    as_run = {name: run.args.get(name) for name in OF_THE_TASK} if run else {}
    given = {
        name: value
        for name, value in settings.flat().items()
        if name in OF_THE_TASK and value is not None
    }
    task = TaskSettings.of(as_run | given | {"nodes": data.nodes})
    links, recommending = task.links, task.recommending
    outputs = settings.outputs or recommending.recommend or (run.logged_outputs if run else None)
    outputs = outputs or (None if links.link is None or run else 1)
    dtype = "int32" if recommending.recommend else None if outputs else settings.dtype
    # Loading torch takes as long as reading a full log, so another process reads it meanwhile.
    with ThreadPoolExecutor(1) as waiting:
        read = "rgat_bench.harness.accuracy_log:AccuracyLog.read"
        answers = waiting.submit(call_isolated, read, log_file, dtype, outputs)
        from rgat_bench.datasets.opening import open_with_task
        from rgat_bench.graph.scoring import Scoring
        from rgat_bench.harness.postprocess import PostProcessIGBH

        dataset = open_with_task(data, task, classes)
    results = log_file.with_name(RESULTS_FILE) if run else None
    require_no_input(text_file, "--output-file", data.nodes, results, dataset=dataset)
    if graph and graph.samples_digest != dataset.task.samples_digest():
        raise InputError(
            f"{log_file} answers other samples; give the --node-type and --nodes of its run"
        )
    scoring = Scoring.of(dataset.for_outputs(outputs) if outputs else dataset, outputs, data.metric)
    scoring.require_labels("scoring")
    return PostProcessIGBH(scoring).score_log(answers.result(), text_file)
