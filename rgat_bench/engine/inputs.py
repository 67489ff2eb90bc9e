"""Opens an engine's dataset and model, or makes the demo's, and checks that they fit."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rgat_bench.backends.registry import NULL_BACKEND
from rgat_bench.datasets.generated.demo import DEMO_CLASSES, built_in_graph, or_the_demo
from rgat_bench.datasets.igbh.reader import IGBH
from rgat_bench.datasets.link_tasks import link_task, relation_in
from rgat_bench.datasets.opening import open_in_time, take_listed_nodes
from rgat_bench.datasets.registry import DataSettings, dataset_at
from rgat_bench.datasets.selection import SeveralFeaturesError, SeveralTypesError
from rgat_bench.engine.look_ahead import require_no_look_ahead, require_no_sample_times
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.errors import InputError
from rgat_bench.files.folders import locked_cache
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.prepared_dataset import DEFAULT_MEMORY_LIMIT
from rgat_bench.graph.time_order import in_time_order
from rgat_bench.graph.topology import Graph
from rgat_bench.graph.versions import GraphVersion
from rgat_bench.host.limits import free_memory
from rgat_bench.host.precision import TRUE_FP32
from rgat_bench.links.recording import NAMED_DECODERS
from rgat_bench.models.base import Model, random_model
from rgat_bench.models.checkpoint import checkpoint_file, load_checkpoint, save_checkpoint
from rgat_bench.models.links import NO_DECODER, Links, with_named_decoder
from rgat_bench.models.locks import MODEL_MAKING
from rgat_bench.models.registry import find_model
from rgat_bench.models.seeding import seeded
from rgat_bench.models.training import Trainer
from rgat_bench.models.truncated import Truncated
from rgat_bench.options.pickling import PickledOption
from rgat_bench.options.settings import EVERY_EDGE, as_typed
from rgat_bench.records.progress import log
from rgat_bench.sampling.registry import find_sampler
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.settings import SamplingSettings

_Opener = Callable[..., Dataset]


class Inputs(NamedTuple):
    data: DataSettings
    dataset: Dataset
    model: Model
    model_path: Path | None
    fanouts: tuple[int, ...]
    version: GraphVersion | None = None
    """A model for another type than the task's was confirmed on this version of the graph."""
    links: Links | str = NO_DECODER
    """Text says why the model scores no pairs."""

    @property
    def encoders(self) -> list[Model]:
        return [] if isinstance(self.links, str) else list(self.links.encoders.values())

    @property
    def is_its_own_encoder(self) -> bool:
        return self.model in self.encoders

    @property
    def gives_only_scores(self) -> bool:
        """The module cannot be split, so it has no rows for nodes."""
        return self.is_its_own_encoder and isinstance(self.links, Links) and not self.links.decoder

    @property
    def outputs(self) -> int:
        """The model gives this many values for each node, or for each pair if that is the task."""
        if self.dataset.task.wanted and isinstance(self.links, Links):
            return self.links.outputs
        return self.model.shape.classes

    def with_model(self, model: Model) -> "Inputs":
        """Takes the model for another type, or an encoder."""
        return self._replace(model=model, fanouts=model.fanouts or self.fanouts)

    def sampler(
        self, sampling: SamplingSettings, name: str = "builtin", graph: Graph | None = None
    ) -> NeighbourSampler:
        """Unless it is given the graph, this loads it."""
        if not graph:
            attributes = dict(self.model.attributes)
            graph = self.dataset.graph
            graph = replace(graph, attributes=attributes) if attributes else graph
            graph = in_time_order(graph, self.dataset)
        is_sampled_in_time = bool(graph.clock) and set(self.fanouts) != {EVERY_EDGE}
        return find_sampler(name)(
            graph,
            self.model.schema.seed_type,
            self.fanouts,
            disjoint=sampling.sampling == "disjoint"
            or is_sampled_in_time
            or self.model.reads_seeds,
            seed=sampling.seed,
            fresh=sampling.draws == "fresh",
        )


def open_inputs(settings: EngineSettings, copies_borrowed: bool = False) -> Inputs:
    """With `copies_borrowed`, later changes to the user's tensors or file change no answer."""
    data = data_settings(settings)
    module = settings.model.module

    def opened(data: DataSettings) -> Inputs:
        limit = (
            min(DEFAULT_MEMORY_LIMIT, free_memory() // 2)
            if settings.memory_limit
            else DEFAULT_MEMORY_LIMIT
        )
        open_data = partial(
            open_in_time, task=settings, memory_limit=limit, copies_borrowed=copies_borrowed
        )
        if module:
            return _with_task(settings, _with_module(settings, data, open_data, module))
        inputs = _with_built_in_model(settings, data, partial(open_data, data))
        note_unread_edge_data(inputs.dataset)
        if settings.outputs.layer is not None:
            model = Truncated(inputs.model, settings.outputs.layer)
            inputs = inputs._replace(model=model, fanouts=inputs.fanouts[: model.shape.layers])
        return _with_task(settings, inputs)

    try:
        return opened(data)
    except SeveralFeaturesError as error:
        fitting = []
        for choice in error.choices:
            with suppress(InputError):
                fitting.append(opened(data.model_copy(update={"node_features": choice})))
            if len(fitting) > 1:
                break
        if len(fitting) != 1:
            raise
        log.info("Only the features %s fit the model.", as_typed(fitting[0].data.node_features))
        return fitting[0]


def _with_task(settings: EngineSettings, inputs: Inputs) -> Inputs:
    inputs = _with_links(settings, inputs)
    dataset = inputs.dataset
    if not dataset.task.wanted:
        take_listed_nodes(dataset, settings)
    if not settings.times.time_attribute:
        models = dict.fromkeys([inputs.model, *inputs.encoders])
        for model in models if settings.model.module else ():
            require_no_look_ahead(dataset, model)
        require_no_sample_times(dataset, models)
    dataset.sample_moments()  # this refuses dates that the graph's times cannot be compared with
    return inputs


def _with_links(settings: EngineSettings, inputs: Inputs) -> Inputs:
    """Adds a decoder that the user has named, and makes the links a run's task if they are."""
    dataset = inputs.dataset
    if (name := settings.model.decoder) in NAMED_DECODERS:
        relation = relation_in(dataset, settings.links.link)
        with MODEL_MAKING, TRUE_FP32, torch.inference_mode(False):
            inputs = inputs._replace(
                links=with_named_decoder(inputs.model, dataset, relation, name)
            )
    if isinstance(links := inputs.links, str):
        if settings.asks_for_links:
            raise InputError(links)
        return inputs
    if not (settings.offers_every_task or settings.asks_for_links or inputs.is_its_own_encoder):
        return inputs._replace(links=NO_DECODER)
    if settings.scale.shard_features or settings.backend.backend == NULL_BACKEND:
        raise InputError("links cannot be scored with --shard-features, or by the null backend")
    if settings.recommending.recommend:
        links.require_one_output()
    if not (settings.offers_every_task or settings.keeps_outputs):
        settings.data.refuse(["nodes"], "a run on links, whose samples come from the graph's pairs")
        dataset.task = link_task(dataset, links.relation, settings.recommending, settings.ids)
    return inputs


def note_unread_edge_data(dataset: Dataset) -> None:
    if names := sorted({key.name for key in dataset.attributes if key.is_of_edges}):
        log.warning(
            "Our own models read no data of the edges, so %s is left out.", " and ".join(names)
        )


def _with_built_in_model(
    settings: EngineSettings, data: DataSettings, open_data: _Opener
) -> Inputs:
    name = settings.model.model_name
    kind = find_model(name)
    file = _checkpoint_path(settings)
    if not file:
        dataset = open_data(self_loops=kind.needs_self_loops)
        recipe = kind.recipe._replace(fanouts=settings.sampling.fanouts or kind.recipe.fanouts)
        shape = recipe.shape(dataset.schema, dataset.task.class_count)
        model = random_model(kind, dataset.schema, shape, settings.sampling.seed)
        return Inputs(data, dataset, model, None, recipe.fanouts)
    checkpoint = load_checkpoint(file)
    if checkpoint.model_name != name:
        raise InputError(f"{file} needs --model-name {checkpoint.model_name}")
    dataset = open_data(likely_classes=checkpoint.shape.classes, self_loops=kind.needs_self_loops)
    whose = "the demo, which runs without --dataset-path," if settings.is_demo else "the dataset"
    model = checkpoint.model_for(dataset.schema, dataset.task.class_count, whose)
    layers = checkpoint.shape.layers
    fanouts = settings.sampling.fanouts or checkpoint.fanouts or kind.recipe.fanouts[:layers]
    if len(fanouts) != layers:
        raise InputError(f"{file} has {layers} layers, so --fanouts needs as many")
    return Inputs(data, dataset, model, file, fanouts)


def _with_module(
    settings: EngineSettings, data: DataSettings, open_data: _Opener, given: PickledOption | str
) -> Inputs:
    # These import PyG, which takes seconds.
    from rgat_bench.datasets.pyg_objects import as_users_object
    from rgat_bench.engine.own_module import ModuleImporter
    from rgat_bench.importing.loading import lazy_parameters, load_module, may_draw_weights

    file = settings.model.model_path
    sampling = settings.sampling
    open_graph = partial(open_data, self_loops=False, keeps_sparse=not sampling.fanouts)

    def users_graph() -> object:
        try:
            return as_users_object(open_graph(data))
        except SeveralTypesError as error:
            return as_users_object(
                open_graph(data.model_copy(update={"node_type": error.types[0]}))
            )

    # The seed makes every worker's random weights the same. A trained module draws none, and
    # then torch's generator is left to the user's other threads.
    guard = seeded(sampling.seed) if may_draw_weights(given) else MODEL_MAKING
    with guard, torch.inference_mode(False), TRUE_FP32:
        module = load_module(given, file, settings.model.method, users_graph)
        unset = lazy_parameters(module)
        dataset, model, links = ModuleImporter(module, settings, data, open_graph).imported()
    plans: list[Any] = [model] if isinstance(links, str) else [model, *links.encoders.values()]
    filled = {name for plan in plans for name in unset - lazy_parameters(plan.module)}
    if filled and not settings.model.random_weights:
        raise InputError(
            f"the model's {min(filled)} is lazy and has never been called, so it would be random; "
            "give the trained model, or --random-weights to time only"
        )
    if settings.model.model and settings.model.random_weights and not filled:
        raise InputError(
            "--random-weights does not apply to a model given as an object, with weights"
        )
    if isinstance(dataset, IGBH) and model.shape.classes == 19 and not data.num_classes:
        dataset = open_data(data, likely_classes=19, self_loops=False)
    clock = dataset.clock
    dataset = dataset.for_outputs(model.shape.classes)
    dataset.clock = clock
    return Inputs(data, dataset, model, file, model.fanouts, links=links)


def data_settings(settings: EngineSettings) -> DataSettings:
    data = settings.data
    if settings.is_demo:
        return or_the_demo(data)
    recognised = None if data.store else dataset_at(data.dataset_path)
    return data.model_copy(update={"dataset": data.dataset or recognised})


def _checkpoint_path(settings: EngineSettings) -> Path | None:
    model = settings.model
    if model.model_path:
        return checkpoint_file(model.model_path)
    return (
        demo_checkpoint(model.model_name) if settings.is_demo and not model.random_weights else None
    )


def demo_checkpoint(model_name: str) -> Path:
    folder = built_in_graph("demo")
    kind = find_model(model_name)
    with locked_cache(folder.name):
        if not (checkpoint := folder / f"{model_name.upper()}.pt").exists():
            log.info("Training the demo's model, once.")
            dataset = IGBH(folder, num_classes=DEMO_CLASSES, self_loops=kind.needs_self_loops)
            recipe = kind.recipe._replace(hidden=32, epochs=8, learning_rate=0.01)
            trainer = Trainer(kind, recipe, dataset)
            trainer.train()
            save_checkpoint(trainer.model, model_name, checkpoint)
    return checkpoint
