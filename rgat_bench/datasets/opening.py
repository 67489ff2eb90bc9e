"""Opens the dataset that the settings name: a shared store, IGBH, a reader's graph or a user's."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from rgat_bench.datasets.clocks import clock_for
from rgat_bench.datasets.generated.demo import DEMO_CLASSES, or_the_demo
from rgat_bench.datasets.igbh.reader import IGBH
from rgat_bench.datasets.igbh.sizes import IGBH_SIZES
from rgat_bench.datasets.link_tasks import link_task, relation_in
from rgat_bench.datasets.node_tables import TableTask, read_nodes
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.datasets.registry import (
    DATASET_NAMES,
    GRAPHBOLT,
    PYG_FILE,
    READERS,
    DataSettings,
    TaskSettings,
    dataset_at,
)
from rgat_bench.datasets.selection import Selection, SeveralTypesError
from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.prepared_dataset import DEFAULT_MEMORY_LIMIT, Preparation
from rgat_bench.graph.stores.shared import SharedDataset
from rgat_bench.graph.topology import Relation
from rgat_bench.options.imports import load_callable
from rgat_bench.options.pickling import PickledOption

_IGBH_ONLY = ("layout", "num_classes")
_GRAPHBOLT_ONLY = ("task", "node_features")
_SELECTING = ("node_type", "nodes", "ignore_edge_attributes", *_GRAPHBOLT_ONLY)


def open_dataset(
    settings: DataSettings,
    likely_classes: int | None = None,
    self_loops: bool | None = None,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    copies_borrowed: bool = False,
    keeps_sparse: bool = False,
    time_attribute: str | None = None,
) -> Dataset:
    """Reads the labels. The graph and the features are loaded on first use.

    `likely_classes`, from a checkpoint or a result, picks IGBH's label set when the settings do
    not, and tells a user's graph of classes that none of its nodes has.
    `self_loops` is what the model needs, and None suits a caller that will not run a model.
    """
    if settings.store:
        return _open_store(settings, settings.store, self_loops)
    if not settings.names_data:
        settings = or_the_demo(settings)
        likely_classes = likely_classes or DEMO_CLASSES
    preparation = Preparation(
        folder=settings.prepared,
        feature_dtype=settings.feature_dtype,
        self_loops=self_loops is not False,
        in_memory=settings.in_memory,
        memory_limit=memory_limit,
        copies_borrowed=copies_borrowed,
        keeps_sparse=keeps_sparse,
    )
    name = settings.dataset or dataset_at(settings.dataset_path)
    path = settings.dataset_path
    if isinstance(name, PickledOption):
        selection = _selection(settings, likely_classes, time_attribute)
        return _open_object(settings, name, preparation, selection)
    if name not in DATASET_NAMES:
        hint = "; a file or folder is given with --dataset-path" * Path(name).exists()
        raise InputError(f"unknown dataset {name!r}; choose from {', '.join(DATASET_NAMES)}{hint}")
    if path is None:
        raise InputError(f"say where {name} is with --dataset-path")
    if name in IGBH_SIZES:
        return _open_igbh(settings, path, IGBH_SIZES[name], preparation, likely_classes)
    settings.refuse(_IGBH_ONLY if name == GRAPHBOLT else _IGBH_ONLY + _GRAPHBOLT_ONLY, name)
    is_users = name in (PYG_FILE, GRAPHBOLT)
    selection = _selection(settings, likely_classes if is_users else None, time_attribute)
    dataset = _read(name, path, preparation, selection)
    dataset.is_users = is_users
    return dataset


def open_in_time(settings: DataSettings, *, task: TaskSettings, **options: Any) -> Dataset:
    """Is `open_dataset` with the clock. It leaves any table to `take_listed_nodes`."""
    if task.listed_nodes is not None:
        settings = settings.model_copy(update={"nodes": None})
    dataset = open_dataset(settings, time_attribute=task.times.attribute, **options)
    dataset.clock = clock_for(dataset, task.times)
    return dataset


def take_listed_nodes(dataset: Dataset, task: TaskSettings) -> None:
    if (nodes := task.listed_nodes) is not None:
        node_type = dataset.task.node_type
        own_ids = OwnIds(dataset, task.ids.id_attribute, [node_type])
        dataset.task = TableTask(dataset, read_nodes(nodes, node_type, own_ids, task.times))


def open_for_links(
    settings: DataSettings,
    named: tuple[str, ...] | None,
    open_data: Callable[[DataSettings], Dataset],
) -> tuple[Dataset, Relation]:
    """The task's node type is then the relation's source, unless the dataset prescribes one."""

    def of_type(node_type: str) -> Dataset:
        return open_data(settings.model_copy(update={"node_type": node_type}))

    try:
        dataset = open_data(settings)
    except SeveralTypesError as error:
        dataset = of_type(error.types[0]) if error.types else open_data(settings)
    relation = relation_in(dataset, named)
    if dataset.task.node_type != relation.source and not (settings.store or dataset.is_igbh):
        dataset = of_type(relation.source)
    return dataset, relation


def open_with_task(
    settings: DataSettings,
    task: TaskSettings,
    likely_classes: int | None = None,
    self_loops: bool | None = None,
) -> Dataset:
    """Is for a caller that has no model, so only the options can say that the task is links."""
    open_data = partial(
        open_in_time, task=task, likely_classes=likely_classes, self_loops=self_loops
    )
    if task.links.link is None and not task.recommending.recommend:
        take_listed_nodes(dataset := open_data(settings), task)
        return dataset
    dataset, relation = open_for_links(settings, task.links.link, open_data)
    dataset.task = link_task(dataset, relation, task.recommending, task.ids)
    return dataset


def _open_igbh(
    settings: DataSettings, path: Path, size: str, preparation: Preparation, classes: int | None
) -> IGBH:
    settings.refuse(_SELECTING, "IGBH, whose samples are its validation papers")
    settings.refuse(
        [] if settings.metric == "accuracy" else ["metric"], "IGBH, which MLPerf scores by accuracy"
    )
    if (count := settings.num_classes) is None:
        count = 19 if classes == 19 else 2983
    storage = asdict(preparation)
    storage["prepared"] = storage.pop("folder")
    del storage["keeps_sparse"]
    return IGBH(path, size, num_classes=count, layout=settings.layout, **storage)


def _read(name: str, path: Path, preparation: Preparation, selection: Selection) -> Dataset:
    """Imports only the reader that is needed, since PyG takes seconds to import."""
    if name == GRAPHBOLT:
        from rgat_bench.datasets.graphbolt.reader import GraphBoltDataset

        return GraphBoltDataset(path, preparation, selection)
    from rgat_bench.datasets.pyg import PygDataset

    try:
        data = load_callable(READERS[name], f"the reader of {name}")(path, name)
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename or path}: {error.strerror or error}"
        ) from error
    if name == PYG_FILE:
        return PygDataset(data, path, path.name, preparation, selection, is_borrowed=True)
    return PygDataset(data, path, name, preparation, selection)


def _open_object(
    settings: DataSettings, given: PickledOption, preparation: Preparation, selection: Selection
) -> Dataset:
    from rgat_bench.datasets.pyg import PygObject

    if isinstance(given.content, IGBH):
        raise InputError("give IGBH's folder as --dataset-path, and its size's name as --dataset")
    settings.refuse(
        ["dataset_path", "prepared", *_IGBH_ONLY, *_GRAPHBOLT_ONLY], "a graph given as an object"
    )
    dataset = PygObject(given.content, "the graph", preparation, selection)
    dataset.is_users = True
    return dataset


def _selection(
    settings: DataSettings, classes: int | None, time_attribute: str | None
) -> Selection:
    nodes = settings.nodes.content if isinstance(settings.nodes, PickledOption) else settings.nodes
    return Selection(
        settings.node_type,
        nodes,
        settings.ignore_edge_attributes,
        classes,
        settings.task,
        settings.node_features or (),
        time_attribute,
    )


def _open_store(settings: DataSettings, name: str, self_loops: bool | None) -> SharedDataset:
    settings.refuse(["dataset", "dataset_path", "in_memory", "prepared", *_IGBH_ONLY], "--store")
    settings.refuse(_SELECTING, "--store; give it to `store publish`")
    shared = SharedDataset(name)
    if settings.feature_dtype not in (None, shared.feature_dtype):  # a copy would not be shared
        raise InputError(
            f"store {name!r} holds {shared.feature_dtype} features; "
            f"publish one with --feature-dtype {settings.feature_dtype}"
        )
    could_have_loops = any(source == target for source, _, target in shared.graph.adjacency)
    if could_have_loops and self_loops not in (None, shared.has_self_loops):
        raise InputError(
            f"store {name!r} was published {'without' if self_loops else 'with'} added self-loops, "
            "which does not suit this model; publish one with the model's --model-name"
        )
    return shared
