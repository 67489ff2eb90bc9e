"""The `accuracy` job."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rgat_bench.datasets.registry import IGBH_SIZES, DataSettings, LabelSettings, open_dataset
from rgat_bench.errors import InputError
from rgat_bench.harness.accuracy_log import ACCURACY_TEXT
from rgat_bench.harness.result import Score, own_result
from rgat_bench.runtime.isolation import call_isolated
from rgat_bench.tools.settings import AccuracySettings


def accuracy(**options: Any) -> Score:
    """Scores any harness's accuracy log and writes `accuracy.txt`."""
    settings = AccuracySettings.of(options)
    if settings.dataset_size:
        name = next(name for name, size in IGBH_SIZES.items() if size == settings.dataset_size)
        if IGBH_SIZES.get(settings.dataset or name) != settings.dataset_size:
            raise InputError(f"--dataset-size {settings.dataset_size} is not {settings.dataset}")
        settings = settings.model_copy(update={"dataset": name})
    log_file = settings.mlperf_accuracy_file
    text_file = settings.output_file or log_file.with_name(ACCURACY_TEXT)
    if text_file.resolve() == log_file.resolve():
        raise InputError(f"--output-file would overwrite the log, {log_file}")
    classes = run.args["num_classes"] if (run := own_result(log_file.parent)) else None
    # Loading torch takes as long as reading a full log, so another process reads it meanwhile.
    with ThreadPoolExecutor(1) as waiting:
        read = "rgat_bench.harness.accuracy_log:AccuracyLog.read"
        answers = waiting.submit(call_isolated, read, log_file, settings.dtype)
        from rgat_bench.harness.postprocess import PostProcessIGBH

        dataset = open_dataset(DataSettings.of(settings.given(LabelSettings)), classes)
    return PostProcessIGBH(dataset).score_log(answers.result(), text_file)
