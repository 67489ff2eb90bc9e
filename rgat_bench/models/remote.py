"""Stands in for a model that runs behind an endpoint, of which nothing is known here."""

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.models.base import Model, Shape
from rgat_bench.network.description import Network


class RemoteModel(Model):
    obstacle = "it runs behind an endpoint"

    def __init__(self, dataset: Dataset) -> None:
        features = dataset.schema.widths[dataset.seed_type]
        super().__init__(dataset.schema, Shape(features, dataset.class_count, 0, 0, 1))

    def as_network(self) -> Network:
        raise InputError("this needs the model that the endpoint serves; give it as to `serve`")
