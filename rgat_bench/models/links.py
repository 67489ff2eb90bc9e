"""Defines a model of links: an encoder for each end of a relation, and a decoder."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import Relation
from rgat_bench.links.decoder import Decoder
from rgat_bench.links.recording import named_decoder
from rgat_bench.models.base import Model

NO_DECODER = (
    "the model takes no edge_label_index, and has no encode and decode; give --decoder dot, cosine "
    "or the name of a submodule"
)
ONLY_SCORES = "the model scores pairs, and has no outputs for nodes"
OwnScores = Callable[[np.ndarray, Callable[[], object]], np.ndarray]
"""Takes rows of pairs, and a function that runs an encoder on the whole graph. It has that run
score the pairs by the module's own call, and returns a row of outputs for each."""


class Links(NamedTuple):
    relation: Relation
    encoders: Mapping[str, Model]
    """Has the model that gives each end's rows, by node type."""
    decoder: Decoder | None
    """Is None if the module cannot be split. It is then called as it is, on the whole graph."""
    outputs: int
    own_scores: OwnScores | None = None
    """Is None unless the decoder is a part of the user's module."""

    def require_one_output(self) -> None:
        if self.outputs != 1:
            raise InputError(
                f"recommending needs one score for each pair, and the model gives {self.outputs}"
            )


def with_named_decoder(model: Model, source: GraphSource, relation: Relation, name: str) -> Links:
    """The model's own outputs are the rows."""
    encoders = {
        each: model if each == model.schema.seed_type else model.for_type(each, source)
        for each in dict.fromkeys([relation.source, relation.target])
    }
    widths = [encoders[each].shape.classes for each in (relation.source, relation.target)]
    if widths[0] != widths[1]:
        raise InputError(
            f"--decoder {name} needs rows of one width, and the model gives {widths[0]:,} values "
            f"for each {relation.source} and {widths[1]:,} for each {relation.target}"
        )
    return Links(relation, encoders, named_decoder(name, widths[0]), 1)
