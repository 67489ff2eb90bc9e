"""Lists the reasons why a run could not be submitted in the closed division."""

from collections.abc import Iterator

from rgat_bench.backends.registry import NULL_BACKEND
from rgat_bench.harness.loadgen import lg
from rgat_bench.harness.official import CHECKPOINT_MD5, CLASSES, SAMPLES, SECONDS, is_official
from rgat_bench.models.registry import OFFICIAL_MODEL
from rgat_bench.runtime.resolve import ResolvedRun
from rgat_bench.settings import OFFICIAL_FANOUTS


def obstacles(run: ResolvedRun, checkpoint_md5: str | None, test: lg.TestSettings) -> Iterator[str]:
    dataset, model = run.dataset, run.given.model
    if dataset.generated:
        yield "the graph is generated"
    elif not is_official(dataset):
        yield f"the dataset is not IGBH-full with {CLASSES:,} classes and {SAMPLES:,} samples"
    if model.conf_name != OFFICIAL_MODEL:
        yield "the model is not R-GAT"
    elif run.backend_name == NULL_BACKEND:
        yield "the null backend computes nothing"
    elif model.random_weights:
        yield "the weights are random"
    elif checkpoint_md5 != CHECKPOINT_MD5:
        yield "the checkpoint is not MLCommons' RGAT.pt"
    if run.fanouts != OFFICIAL_FANOUTS:
        yield "the fan-outs are not 15,10,5"
    if run.given.load.scenario != "Offline":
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
