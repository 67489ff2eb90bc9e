"""Opens the dataset that the settings name: a shared store, IGBH, or a registered reader's."""

from rgat_bench.datasets.igbh.reader import IGBH
from rgat_bench.datasets.igbh.sizes import IGBH_SIZES
from rgat_bench.datasets.registry import DATASET_NAMES, DEFAULT_DATASET, READERS
from rgat_bench.datasets.settings import DataSettings
from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.prepared_dataset import DEFAULT_MEMORY_LIMIT, Preparation
from rgat_bench.graph.stores.shared import SharedDataset
from rgat_bench.imports import load_callable

_IGBH_ONLY = ("layout", "num_classes")


def open_dataset(
    settings: DataSettings,
    likely_classes: int | None = None,
    self_loops: bool | None = None,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> Dataset:
    """Reads the labels and the splits. The graph and the features are loaded on first use.

    `likely_classes`, from a checkpoint, picks IGBH's label set when the settings do not.
    `self_loops` is what the model needs, and None suits a caller that will not run a model.
    """
    if settings.store:
        return _open_store(settings, settings.store, self_loops)
    name, path = settings.dataset or DEFAULT_DATASET, settings.dataset_path
    if name not in DATASET_NAMES:
        raise InputError(f"unknown dataset {name!r}; choose from {', '.join(DATASET_NAMES)}")
    if path is None:
        raise InputError(f"say where {name} is with --dataset-path")
    storage = settings.model_dump(include={"in_memory", "feature_dtype"})
    storage |= {"self_loops": self_loops is not False, "memory_limit": memory_limit}
    if name in IGBH_SIZES:
        if (classes := settings.num_classes) is None:
            classes = 19 if likely_classes == 19 else 2983
        storage |= {"layout": settings.layout, "prepared": settings.prepared}
        return IGBH(path, IGBH_SIZES[name], num_classes=classes, **storage)

    from rgat_bench.datasets.pyg import PygDataset  # PyG takes seconds to import

    settings.refuse(_IGBH_ONLY, name)
    try:
        data = load_callable(READERS[name], f"the reader of {name}")(path, name)
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename or path}: {error.strerror or error}"
        ) from error
    return PygDataset(data, path, name, Preparation(folder=settings.prepared, **storage))


def _open_store(settings: DataSettings, name: str, self_loops: bool | None) -> SharedDataset:
    settings.refuse(["dataset", "dataset_path", "in_memory", "prepared", *_IGBH_ONLY], "--store")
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
