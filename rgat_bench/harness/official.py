"""What MLPerf asks of an R-GAT submission, and where a run falls short of it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import mlperf_loadgen as lg

from rgat_bench.datasets.igbh.layout import FULL_PAPERS
from rgat_bench.harness.settings import RunSettings
from rgat_bench.settings import OFFICIAL_FANOUTS

if TYPE_CHECKING:  # `check` and `report` need not wait for torch
    from rgat_bench.graph.dataset import Dataset

ACCURACY_TARGET = 0.721314  # 99% of the reference's 72.86%
SAMPLES = 788_379
SECONDS = 600
_CLASSES = 2_983
CHECKPOINT_MD5 = "81225f862db03e6042f68b088b84face"


def is_official(dataset: "Dataset") -> bool:
    sizes = len(dataset.labels), len(dataset.query_nodes), dataset.class_count
    return sizes == (FULL_PAPERS, SAMPLES, _CLASSES) and not dataset.generated


def obstacles(
    run: RunSettings, dataset: "Dataset", checkpoint_md5: str | None, test: lg.TestSettings
) -> Iterator[str]:
    """Each reason why the run could not be submitted in the closed division."""
    if dataset.generated:
        yield "the graph is generated"
    elif not is_official(dataset):
        yield f"the dataset is not IGBH-full with {_CLASSES:,} classes and {SAMPLES:,} samples"
    if run.model_name != "rgat":
        yield "the model is not R-GAT"
    elif run.backend == "null":
        yield "the null backend computes nothing"
    elif run.random_weights:
        yield "the weights are random"
    elif checkpoint_md5 != CHECKPOINT_MD5:
        yield "the checkpoint is not MLCommons' RGAT.pt"
    if run.fanouts != OFFICIAL_FANOUTS:
        yield "the fan-outs are not 15,10,5"
    if run.scenario != "Offline":
        yield "only Offline can be submitted"
    if test.mode == lg.TestMode.AccuracyOnly:
        if test.accuracy_sample_count_override < len(dataset.query_nodes):
            yield "some samples are left out"
        return
    if test.min_duration_ms < 1e3 * SECONDS:
        yield f"the minimum duration is below {SECONDS} s"
    if test.min_query_count < SAMPLES:
        yield f"the minimum sample count is below {SAMPLES:,}"
    if test.performance_sample_count_override < len(dataset.query_nodes):
        yield "some samples are not loaded"
    if not test.sample_concatenate_permutation:
        yield "samples are not issued equally often"
    if test.performance_issue_same or test.performance_issue_unique:
        yield "a conf file chooses the samples"
