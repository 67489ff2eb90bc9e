"""Defines the dataset, checkpoint, accuracy and duration that MLPerf requires for R-GAT."""

from typing import TYPE_CHECKING

from rgat_bench.datasets.downloads import sources
from rgat_bench.datasets.igbh.layout import FULL_PAPERS

if TYPE_CHECKING:  # `check` and `report` need not wait for torch
    from rgat_bench.graph.dataset import Dataset

ACCURACY_TARGET = 0.721314  # 99% of the reference's 72.86%
SAMPLES = 788_379
SECONDS = 600
CLASSES = 2_983
CHECKPOINT_MD5 = sources.CHECKPOINT_MD5


def imitates_igbh(dataset: "Dataset") -> bool:
    """Says whether a reader might take this dataset's figures for a guide to IGBH-full's."""
    return not (is_official(dataset) or dataset.is_users)


def is_official(dataset: "Dataset") -> bool:
    sizes = len(dataset.task.labels), len(dataset.task.query_nodes), dataset.task.class_count
    return sizes == (FULL_PAPERS, SAMPLES, CLASSES) and not dataset.generated
