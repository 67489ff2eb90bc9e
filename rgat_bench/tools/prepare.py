"""The `prepare` command."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rgat_bench.datasets.registry import DataSettings
from rgat_bench.errors import InputError
from rgat_bench.models.registry import OFFICIAL_MODEL, NameOrFactory, needs_self_loops
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.pickling import PickledOption
from rgat_bench.options.settings import Settings, option

_PROGRAM_BYTES = 350_000_000  # Python, torch and Numba


class PrepareSettings(Settings):
    data: DataSettings
    model_name: NameOrFactory = option(OFFICIAL_MODEL, "the model, which may need self-loops added")
    memory_limit: Annotated[float, Field(ge=0.5)] = option(
        2.0, "the maximum private memory to use, in GB"
    )


@takes_options(PrepareSettings, "dataset_path")
def prepare(**options: Any) -> Path:
    """Prepares what is missing or damaged, verifies the rest, and returns the store's folder."""
    settings = PrepareSettings.of(options)
    settings.refuse(["in_memory", "store"], "prepare")
    if isinstance(settings.data.dataset, PickledOption):
        raise InputError("a graph that is given as an object needs no preparing")
    from rgat_bench.datasets.opening import open_dataset
    from rgat_bench.graph.prepared_dataset import PreparedDataset

    dataset = open_dataset(
        settings.data,
        self_loops=needs_self_loops(settings.model_name),
        memory_limit=int(1e9 * settings.memory_limit) - _PROGRAM_BYTES,
    )
    assert isinstance(dataset, PreparedDataset)
    dataset.verify()
    return dataset.store.folder
