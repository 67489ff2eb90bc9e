"""The `train` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from rgat_bench.datasets.registry import DataSettings
from rgat_bench.errors import InputError, RunError
from rgat_bench.files.disk import require_space, require_writable, unused_name
from rgat_bench.files.folders import kept_folder
from rgat_bench.host.devices import CPU, IPU, Device, choose_device, require_numbered_gpu
from rgat_bench.models.registry import MODELS, OFFICIAL_MODEL, ModelName, find_model
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import Fanouts, Seed, Settings, option

if TYPE_CHECKING:
    from rgat_bench.models.base import Model, Recipe


def _recipe_option(description: str) -> Any:
    return option(None, f"{description} (default: the model's own)")


class TrainSettings(Settings):
    data: DataSettings
    output: Path = option(..., "the checkpoint to write")
    model_name: ModelName = option(OFFICIAL_MODEL, "the model")
    hidden: PositiveInt | None = _recipe_option("the width of each layer")
    heads: PositiveInt | None = _recipe_option("the number of attention heads")
    fanouts: Fanouts | None = _recipe_option("edges drawn at each hop, one for each layer")
    eval_fanouts: Fanouts | None = option(None, "for validation and the test (default: --fanouts)")
    epochs: PositiveInt | None = _recipe_option("passes over the training nodes")
    batch_size: PositiveInt | None = _recipe_option("seeds in each step")
    learning_rate: PositiveFloat | None = _recipe_option("Adam's learning rate")
    weight_decay: NonNegativeFloat | None = _recipe_option("Adam's weight decay")
    sampler: Literal["builtin", "graphbolt"] = option("builtin", "the loader")
    device: Device | None = option(None, "cpu, cuda or cuda:N (default: a GPU if there is one)")
    seed: Seed = option(0, "the seed of the weights, the order of nodes and the sampler")


class Accuracies(NamedTuple):
    validation: float
    test: float | None
    """Is None without labelled test nodes, as in IGBH, whose samples are its validation nodes."""


@takes_options(TrainSettings, "dataset_path")
def train(**options: Any) -> Accuracies:
    """Trains a model, and saves the epoch that is best on the validation nodes."""
    settings = TrainSettings.of(options)
    from rgat_bench.datasets.opening import open_dataset
    from rgat_bench.models.checkpoint import checkpoint_bytes
    from rgat_bench.models.training import Trainer
    from rgat_bench.sampling.registry import find_sampler

    kind = find_model(settings.model_name)
    sampler = find_sampler(settings.sampler)
    recipe = _recipe(settings, kind.recipe)
    device = _device(settings.device)
    if settings.output.exists():
        raise InputError(f"{settings.output} already exists; choose another --output")
    require_writable(settings.output.parent)
    dataset = open_dataset(settings.data, self_loops=kind.needs_self_loops)
    trainer = Trainer(
        kind,
        recipe,
        dataset,
        sampler=sampler,
        eval_fanouts=settings.eval_fanouts,
        device=device,
        seed=settings.seed,
    )
    fanouts = settings.eval_fanouts or recipe.fanouts
    test_nodes = trainer.test_nodes()
    size = len(checkpoint_bytes(trainer.model, settings.model_name, fanouts))
    require_space(settings.output.parent, size, "the checkpoint")
    validation = trainer.train()
    _save(trainer.model, settings.model_name, settings.output, fanouts)
    return Accuracies(validation, None if test_nodes is None else trainer.evaluate(test_nodes))


def _recipe(settings: TrainSettings, defaults: "Recipe") -> "Recipe":
    if settings.heads and not defaults.heads:
        raise InputError(f"--heads does not apply to {MODELS[settings.model_name].title}")
    given = settings.model_dump(include=set(defaults._fields), exclude_none=True)
    recipe = defaults._replace(**given)
    if recipe.hidden % (recipe.heads or 1):
        raise InputError(f"--hidden {recipe.hidden} is not a multiple of --heads {recipe.heads}")
    if len(settings.eval_fanouts or recipe.fanouts) != len(recipe.fanouts):
        raise InputError(f"--eval-fanouts needs {len(recipe.fanouts)} numbers, one for each layer")
    return recipe


def _device(wanted: str | None) -> str:
    if wanted == IPU:
        raise InputError("`train` needs --device cpu or cuda")
    require_numbered_gpu(wanted or CPU)
    return choose_device(wanted)


def _save(model: "Model", model_name: str, file: Path, fanouts: tuple[int, ...]) -> None:
    """Saves the model elsewhere if the name was taken during training, or the disk has filled."""
    from rgat_bench.models.checkpoint import save_checkpoint

    try:
        save_checkpoint(model, model_name, file, fanouts)
    except InputError as error:
        kept = unused_name(file) if file.exists() else kept_folder() / file.name
        save_checkpoint(model, model_name, kept, fanouts)
        raise RunError(f"{error}. The trained model is kept in {kept}") from error
