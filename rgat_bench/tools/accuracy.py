"""The `accuracy` job."""

from typing import Any

from rgat_bench.datasets.catalog import IGBH_SIZES, DataSettings, LabelSettings, open_dataset
from rgat_bench.errors import InputError
from rgat_bench.harness.accuracy_log import ACCURACY_TEXT, score_log
from rgat_bench.harness.result import Score
from rgat_bench.tools.settings import AccuracySettings
from rgat_bench.tools.submission.folders import own_result


def accuracy(**options: Any) -> Score:
    """Scores any harness's accuracy log and writes `accuracy.txt`."""
    settings = AccuracySettings.of(options)
    if settings.dataset_size:
        name = next(name for name, size in IGBH_SIZES.items() if size == settings.dataset_size)
        if settings.dataset not in (None, name):
            raise InputError(f"--dataset-size {settings.dataset_size} is not {settings.dataset}")
        settings = settings.model_copy(update={"dataset": name})
    log_file = settings.mlperf_accuracy_file
    text_file = settings.output_file or log_file.with_name(ACCURACY_TEXT)
    if text_file.resolve() == log_file.resolve():
        raise InputError(f"--output-file would overwrite the log, {log_file}")
    classes = run.args["num_classes"] if (run := own_result(log_file.parent)) else None
    dataset = open_dataset(DataSettings.of(settings.given(LabelSettings)), classes)
    return score_log(log_file, dataset, text_file, settings.dtype)
