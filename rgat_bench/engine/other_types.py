"""Opens a user's module for another of its node types, on the graph that is already loaded."""

from dataclasses import replace
from operator import attrgetter

import numpy as np
import torch

from rgat_bench.backends.base import Workload
from rgat_bench.engine.choice import choose_backend
from rgat_bench.engine.resolve import combined
from rgat_bench.engine.targets import Target
from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import NO_LABEL, Dataset
from rgat_bench.graph.features import RowReader
from rgat_bench.graph.topology import Attribute, Relation
from rgat_bench.host.precision import TRUE_FP32
from rgat_bench.importing.imported import ImportedModule
from rgat_bench.importing.taps import without_taps
from rgat_bench.models.seeding import model_making_lock


def target_for(node_type: str, first: Target) -> Target:
    given, opened = first.choices.given, first.choices.model
    assert isinstance(opened, ImportedModule)
    workload = first.engine.call(attrgetter("workload"))
    dataset = _AsLoaded(first.choices.dataset, workload, opened, node_type)
    with model_making_lock(), torch.inference_mode(False), TRUE_FP32:
        module = without_taps(opened.module)
        model = ImportedModule(module, dataset, given.sampling.fanouts, opened.wishes)
    dataset.fit_to(model.shape.classes)
    model.use_features(workload.features)
    inputs = first.choices.inputs._replace(dataset=dataset, model=model, fanouts=model.fanouts)
    choices = combined(given, choose_backend(given, inputs), inputs, owns_process=False)
    sampler = inputs.sampler(given.sampling, given.backend.sampler)
    return Target(choices, replace(workload, sampler=sampler, model=model, **vars(choices.request)))


class _AsLoaded(Dataset):
    """Never reads the user's tensors, which may have changed since the first type was opened."""

    def __init__(
        self, given: Dataset, workload: Workload, model: ImportedModule, node_type: str
    ) -> None:
        if not given.node_counts[node_type]:
            raise InputError(f"the graph has no nodes of the type {node_type}")
        self.seed_type, self._model, self._given = node_type, model, given
        self.graph, self.features = (
            replace(workload.sampler.graph, attributes={}),
            workload.features,
        )
        self.featureless, self.has_self_loops = given.featureless, given.has_self_loops
        self.zero_width_types = given.zero_width_types
        self.is_igbh, self.flat_types = given.is_igbh, given.flat_types
        self.matrix_form, self.has_edge_index = given.matrix_form, given.has_edge_index
        self.sparse_layouts, self.wide_features = given.sparse_layouts, given.wide_features
        self.outline, self.mapped_files = given.outline, given.mapped_files
        read = (
            {key: rows.numpy() for key, rows in model.whole.attributes.items()}
            if model.whole
            else model.attributes
        )
        self.attributes = {key: read[key] for key in given.attributes if key in read}
        self.labels = np.broadcast_to(NO_LABEL, self.graph.node_counts[node_type])

    @property
    def feature_dtype(self) -> str:
        return self._given.feature_dtype

    def given_rows(self, node_type: str, lasting: bool = False) -> RowReader:
        return self._model.exact_reader(node_type) or super().given_rows(node_type)

    def stored_attribute(self, attribute: Attribute) -> np.ndarray:
        return self._model.attributes[attribute]

    def given_edges(self) -> dict[Relation, np.ndarray] | None:
        if not (whole := self._model.whole):
            return None
        return {relation: edges.numpy() for relation, edges in whole.edge_index("cpu").items()}
