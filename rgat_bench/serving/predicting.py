"""Computes the answers that `predict` writes, inside its own process."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from rgat_bench.datasets.igbh.sizes import IGBH_SIZES
from rgat_bench.datasets.node_tables import NodeTable, read_nodes
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.datasets.registry import dataset_at
from rgat_bench.datasets.selection import nodes_named
from rgat_bench.engine.answers import classes_of
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.requests import Request
from rgat_bench.engine.resolve import Choices, resolve
from rgat_bench.errors import InputError, RunError, writing
from rgat_bench.files.disk import replacing, require_no_input
from rgat_bench.graph.dataset import Dataset
from rgat_bench.host.limits import require_memory
from rgat_bench.options.pickling import PickledOption
from rgat_bench.records.progress import timed_progress
from rgat_bench.serving.classes import why_no_classes
from rgat_bench.serving.link_tables import Table, pair_table, recommendation_table, require_room
from rgat_bench.serving.seeds import Seeds
from rgat_bench.serving.settings import NPY, PredictSettings
from rgat_bench.serving.writing import Columns, write_table

_PIECE_VALUES = 1 << 20
_BYTES_PER_NODE = 64  # for the lists of the nodes that each layer needs


def write_answers(settings: PredictSettings, file: Path) -> None:
    data = settings.data
    has_own_samples = data.store or (data.dataset or dataset_at(data.dataset_path)) in IGBH_SIZES
    wanted = data.nodes.content if isinstance(data.nodes, PickledOption) else data.nodes
    listed = settings.listed_nodes
    more: dict[str, object] = {"memory_limit": settings.memory_limit, "scratch_folder": file.parent}
    if settings.pairs:
        more["link"] = settings.links.link or ()
    is_for_the_reader = not has_own_samples and listed is None
    given = settings.for_engine(**more, nodes=data.nodes if is_for_the_reader else None)
    choices = resolve(given, owns_process=True)
    dataset = choices.dataset
    require_no_input(settings.output, "--output", dataset=dataset)
    if settings.memory_limit:
        count = sum(dataset.node_counts.values())
        require_memory(_BYTES_PER_NODE * count, "listing the nodes", "; raise --memory-limit")
    links = None if isinstance(choices.inputs.links, str) else choices.links
    types = [links.relation.source, links.relation.target] if links else [dataset.task.node_type]
    own_ids = OwnIds(dataset, settings.ids.id_attribute, types)
    if links:
        settings.refuse(["top_k"], "links; --recommend gives each source's best targets")
    if links and not settings.recommending.recommend:
        settings.refuse(["nodes"], "pairs; it chooses the sources of --recommend")
        table = pair_table(settings, choices, own_ids)
    else:
        if listed is None:
            nodes = NodeTable(_chosen_nodes(dataset, types[0], wanted, bool(has_own_samples)))
        else:
            nodes = read_nodes(listed, types[0], own_ids, settings.times)
        if not len(nodes.ids):
            raise InputError("--nodes names no node")
        seeds = Seeds.of(nodes, types[0], dataset)
        table = (recommendation_table if links else _node_table)(settings, choices, own_ids, seeds)
    # This thread writes, so the engine needs all of its own.
    with (
        closing(Engine(replace(choices, owns_process=False))) as engine,
        closing(table(engine)) as pieces,
        writing(file),
        replacing(file) as stream,
    ):
        write_table(stream, settings.suffix, pieces)


def _node_table(
    settings: PredictSettings, choices: Choices, own_ids: OwnIds, seeds: Seeds
) -> Table:
    ids = seeds.ids
    node_type = choices.model.schema.seed_type
    width = choices.model.shape.classes
    obstacle = why_no_classes(choices)
    if settings.top_k and obstacle:
        raise InputError(f"--top-k needs two or more outputs that are classes, and {obstacle}")
    require_room(settings, 4 * len(ids) * min(width, settings.top_k or width))

    def table(engine: Engine) -> Generator[Columns, None, None]:
        start = 0
        report = timed_progress("Writing")
        for rows in _in_pieces(engine, seeds, max(1, _PIECE_VALUES // width)):
            nodes = ids[span := slice(start, start + len(rows))]
            start = start + len(rows)
            if rows.shape != (len(nodes), width):
                raise RunError(
                    f"the backend answered with {list(rows.shape)}, not {width} outputs each"
                )
            columns = {"id": own_ids.ids_of(nodes, node_type), **seeds.time_column(span)}
            if not obstacle and settings.suffix != NPY:
                columns["class"] = classes_of(rows, nodes, node_type, width, engine.find_cause)
            yield columns | (_best(rows, settings.top_k) if settings.top_k else {"output": rows})
            report(start / len(ids))

    return table


def _best(rows: np.ndarray, count: int) -> Columns:
    classes = np.argsort(-rows, axis=1, kind="stable")[:, :count]
    return {"classes": classes, "scores": np.take_along_axis(rows, classes, 1)}


def _in_pieces(engine: Engine, seeds: Seeds, size: int) -> Iterator[np.ndarray]:
    """Yields the outputs for about `size` ids at a time. Only a pass holds them all at once."""
    report = timed_progress("Computing")
    ids = seeds.ids
    is_sorted = (ids[1:] > ids[:-1]).all()
    distinct, places = (ids, None) if is_sorted else np.unique(ids, return_inverse=True)
    may_pass = engine.choices.keeps_every_edge and not engine.choices.keeps_output
    if (
        may_pass
        and seeds.moments is None
        and engine.answer_in_one_pass(whole := Request(distinct), report)
    ):
        rows = whole.result()
        for span in (slice(start, start + size) for start in range(0, len(ids), size)):
            yield rows[span if places is None else places[span]]
        return
    size = engine.max_batchsize * max(engine.concurrency, size // engine.max_batchsize)
    for start in range(0, len(ids), size):
        yield engine.answer(seeds.request(slice(start, start + size)))
        report(min(1.0, (start + size) / len(ids)))


def _chosen_nodes(
    dataset: Dataset, node_type: str, wanted: object, has_own_samples: bool
) -> np.ndarray:
    """IGBH and a shared store prescribe a run's samples, so their readers take no `--nodes`."""
    count = dataset.node_counts[node_type]
    if wanted is None:
        return np.arange(count)
    if not has_own_samples:
        return dataset.task.query_nodes

    def split(name: str) -> np.ndarray:
        if name == "test":
            raise InputError("this dataset keeps no test split; give --nodes train, val or ids")
        return dataset.task.train_nodes if name == "train" else dataset.task.validation_nodes

    return np.array(nodes_named(wanted, count, node_type, split), np.int64)
