"""Imports a user's module for nodes, for links, or for both."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from torch import nn

from rgat_bench.datasets.link_tasks import relation_in
from rgat_bench.datasets.opening import open_for_links
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.datasets.selection import SeveralTypesError
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.importing.fitting import CallOptions
from rgat_bench.importing.importer import import_module
from rgat_bench.importing.links.splitting import import_links
from rgat_bench.importing.links.ways import AsArgument, ways_to_give_pairs
from rgat_bench.importing.loaders.batches import OF_THE_SEEDS
from rgat_bench.importing.loaders.importer import import_for_loader
from rgat_bench.importing.mentions import mentions
from rgat_bench.links.recording import NAMED_DECODERS
from rgat_bench.models.base import Model
from rgat_bench.models.links import NO_DECODER, Links


class ImportedModule(NamedTuple):
    dataset: Dataset
    model: Model
    """Gives the nodes' outputs. For a module that gives only scores, it is the sources' encoder."""
    links: Links | str = NO_DECODER
    """Text says why the module scores no pairs."""


class ModuleImporter:
    def __init__(
        self,
        module: nn.Module,
        settings: EngineSettings,
        data: DataSettings,
        open_data: Callable[[DataSettings], Dataset],
    ) -> None:
        self._module = module
        self._settings = settings
        self._data = data
        self._open_data = open_data
        given = settings.model
        self._options = CallOptions(settings.outputs.layer, given.model_inputs, given.model_output)
        ways = ways_to_give_pairs(
            module,
            given.model_inputs or {},
            given.method,
            None if given.decoder in NAMED_DECODERS else given.decoder,
        )
        may_be_links = settings.asks_for_links or settings.offers_every_task
        self._ways = [way for way in ways if way.takes_pairs or may_be_links]

    def imported(self) -> ImportedModule:
        """A module that gives outputs for nodes keeps those, unless a command asks for links."""
        settings = self._settings
        needs_pairs = any(isinstance(way, AsArgument) and way.is_required for way in self._ways)
        if settings.model.decoder in NAMED_DECODERS:
            if needs_pairs:
                raise InputError(
                    "the model scores pairs itself, so --decoder needs the --method that encodes"
                )
            return ImportedModule(dataset := self._dataset(), self._for_nodes(dataset))
        if not self._ways:
            if settings.asks_for_links:
                raise InputError(NO_DECODER)
            return ImportedModule(dataset := self._dataset(), self._for_nodes(dataset))
        dataset = self._dataset()
        if needs_pairs or (settings.asks_for_links and not settings.offers_every_task):
            return self._only_links(dataset, self._for_links(dataset))
        return self._for_both(dataset)

    def _for_both(self, dataset: Dataset) -> ImportedModule:
        try:
            links = self._for_links(dataset)
        except InputError as error:
            if self._settings.asks_for_links:
                raise
            try:
                return ImportedModule(dataset, self._for_nodes(dataset), str(error))
            except InputError as of_nodes:
                has_forward = type(self._module).forward is not nn.Module.forward
                if has_forward and not self._ways[0].takes_pairs:
                    raise InputError(f"{of_nodes}. For links, {error}") from None
            raise
        model = None
        with suppress(InputError):  # if the links ran on a small graph, so would the nodes
            is_whole = any(encoder.plan_reason for encoder in links.encoders.values())
            model = self._for_nodes(dataset, tries_whole_graph=is_whole)
        if model and all(_reads_no_more(each, model) for each in links.encoders.values()):
            return ImportedModule(dataset, model, links)
        if model and not self._settings.asks_for_links:
            why = "the model's encoder reads more of the graph than its forward does; give --link"
            return ImportedModule(dataset, model, why)
        return self._only_links(dataset, links)

    def _only_links(self, dataset: Dataset, links: Links) -> ImportedModule:
        if self._options.layer is not None:
            raise InputError(
                "--layer needs a model that gives outputs for nodes; give its --method"
            )
        return ImportedModule(dataset, links.encoders[links.relation.source], links)

    def _dataset(self) -> Dataset:
        settings = self._settings
        if settings.offers_every_task or not settings.asks_for_links:
            try:
                return self._open_data(self._data)
            except SeveralTypesError:
                if not (self._ways or settings.asks_for_links):
                    raise
        return open_for_links(self._data, settings.links.link, self._open_data)[0]

    def _for_nodes(self, dataset: Dataset, tries_whole_graph: bool = True) -> Model:
        options = self._options._replace(tries_whole_graph=tries_whole_graph)
        given = self._module, dataset, self._settings.sampling.fanouts, options
        reads_seed_time = mentions(self._module, "seed_time")
        if dataset.clock and reads_seed_time:
            return import_for_loader(*given)
        try:
            return import_module(*given)
        except InputError as error:
            if reads_seed_time:
                raise InputError(f"{error}. To get seed_time, give --time-attribute") from None
            if dataset.clock and mentions(self._module, *OF_THE_SEEDS):
                with suppress(InputError):
                    return import_for_loader(*given)
            raise

    def _for_links(self, dataset: Dataset) -> Links:
        relation = relation_in(dataset, self._settings.links.link)
        fanouts = self._settings.sampling.fanouts
        links = import_links(self._module, self._ways, relation, dataset, fanouts, self._options)
        if not links.decoder and dataset.clock and dataset.clock.owners & {*dataset.node_counts}:
            raise InputError(
                f"the model's {links.encoders[relation.source].plan_reason}, so --time-attribute "
                "must be of the edges, and not of the nodes"
            )
        return links


def _reads_no_more(encoder: Model, model: Model) -> bool:
    """The engine keeps only what `model` reads of the graph."""
    has_attributes = encoder.attributes.keys() <= model.attributes.keys()
    return has_attributes and {*encoder.exact_types} <= {*model.exact_types}
