"""Presents the first layers of one of our own models as a model, for embeddings."""

from rgat_bench.errors import InputError
from rgat_bench.models.base import Model
from rgat_bench.network.description import Network


class Truncated(Model):
    def __init__(self, whole: Model, layer: str) -> None:
        """`layers.0` is the first layer, after its activation."""
        layers = whole.as_network().layers
        names = [f"layers.{number}" for number in range(len(layers))]
        if layer not in names:
            raise InputError(f"the model has no layer {layer!r}; it has {', '.join(names)}")
        count = names.index(layer) + 1
        width = len(layers[count - 1][whole.schema.seed_type].bias)
        super().__init__(whole.schema, whole.shape._replace(classes=width, layers=count))
        self.whole = whole
        self.eval()

    def as_network(self) -> Network:
        return Network(self.whole.as_network().layers[: self.shape.layers])
