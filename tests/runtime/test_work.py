import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rgat_bench import run
from rgat_bench.cli.text import summarise
from rgat_bench.datasets.igbh.layout import FULL_PAPERS
from rgat_bench.engine.inputs import Inputs
from rgat_bench.graph.topology import Graph, Relation, compress
from rgat_bench.harness.official import SAMPLES
from rgat_bench.models.base import Shape
from rgat_bench.runtime.work import needed_work
from rgat_bench.sampling.settings import SamplingSettings
from tests.support import model_for

SHAPE = Shape(features=10, classes=3, hidden=8, heads=4, layers=1)


def work_of(edges, counts, model_name, official=False, disjoint=False):
    source = list(counts)[-1]
    adjacency = {Relation(source, n, "a"): compress([e], counts["a"]) for n, e in edges.items()}
    graph, name = Graph(counts, adjacency), "disjoint" if disjoint else "shared"
    sizes = {"labels": range(FULL_PAPERS * official), "query_nodes": range(SAMPLES)}
    task = SimpleNamespace(class_count=2983, wanted=None, **sizes)
    dataset = SimpleNamespace(graph=graph, task=task, generated=False, is_users=False, clock=None)
    dataset.sample_moments = lambda: None
    inputs = Inputs(None, dataset, model_for(graph, SHAPE, model_name), None, (9,))
    return needed_work(inputs, SamplingSettings(sampling=name), [np.arange(counts["a"])])


def test_the_work_of_a_sample_takes_the_cheaper_order():
    """Two seeds hear from three nodes in one relation, and from one in the other."""
    edges = {"wide": ([0, 1, 2], [0, 0, 1]), "narrow": ([0, 0], [0, 1])}
    work = work_of(edges, {"a": 2, "b": 3}, "rgat")
    assert work.operations == (2 + 1) * 2 * 10 * 8 / 2 + 2 * 8 * 3
    assert (work.rows, work.feature_values, work.edges) == (2.5, 25, 2.5)
    assert (work.rows_alone, work.caution) == (3, None)


def test_gcn_has_no_classifier():
    work = work_of({"cites": ([0, 1], [1, 0])}, {"a": 2}, "gcn")
    assert work.operations == 2 * 10 * 3


@pytest.mark.parametrize("exception", [None, "official", "disjoint"])
def test_sharing_most_rows_gets_a_caution(exception):
    """Six seeds all hear from the same five nodes."""
    edges = {"all": (list(range(5)) * 6, np.repeat(range(6), 5))}
    options = {exception: True} if exception else {}
    work = work_of(edges, {"a": 6, "b": 5}, "rgat", **options)
    assert (work.rows, work.rows_alone) == (11 / 6, 6)
    assert work.shares_too_much == (exception is None)


@pytest.mark.parametrize("workers", [None, 1])
@pytest.mark.slow
def test_a_run_reports_the_work_of_the_batches_that_it_ran(small, workers):
    options = small | {"backend": "null", "workers": workers, "count": 200}
    alone, together = (run(**options, max_batchsize=size) for size in (1, 200))
    assert alone.work.rows == alone.work.rows_alone == together.work.rows_alone
    assert "says little about IGBH-full" not in summarise(alone)
    assert "says little about IGBH-full" in summarise(together)
    assert f"{together.work.rows:,.0f} distinct rows" in summarise(together)
    assert json.loads(Path("output/results.json").read_text())["work"]["shares_too_much"]
