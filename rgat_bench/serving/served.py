"""Opens one version of the model for serving, and warms it."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from rgat_bench.engine.engine import Engine
from rgat_bench.engine.requests import Request
from rgat_bench.engine.resolve import resolve
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.links import BestTargets, PairScores, Wanted
from rgat_bench.graph.merging import compile_merging
from rgat_bench.graph.shape import GivenChange
from rgat_bench.host.devices import on_the_first_gpu
from rgat_bench.serving.questions import QuestionReader
from rgat_bench.serving.settings import ServeSettings

_VERSION_DIGITS = 12
_TRITON_NAMES = {"BYTES": "STRING"}


class Served:
    def __init__(self, settings: ServeSettings) -> None:
        given = settings.for_engine(offers_every_task=True)
        choices = resolve(given, owns_process=True, is_lasting=True)
        weights = (
            choices.model.weights_digest or choices.checkpoint_md5() or str(given.sampling.seed)
        )
        self.version = hashlib.sha256(weights.encode()).hexdigest()[:_VERSION_DIGITS]
        """Follows from the weights alone, so servers that have the same ones agree on it."""
        self.questions = QuestionReader(choices, settings)
        # Another thread runs the event loop, so the engine needs all of its own.
        with on_the_first_gpu():
            self.engine = Engine(
                replace(choices, owns_process=False), own_ids=self.questions.first_ids
            )
        self.models = {self.questions.usual_type: self.engine.choices.model}
        self._name = settings.name
        try:
            self._warm_up()
            if settings.state or settings.warm_up_only:
                compile_merging()
        except BaseException:
            self.engine.close()
            raise

    def metadata(self) -> dict[str, Any]:
        platform = f"rgat_bench_{self.engine.choices.backend_name}"
        named = {"name": self._name, "versions": [self.version], "platform": platform}
        return named | self.questions.tensors()

    def triton_config(self) -> dict[str, Any]:
        """Triton's tools read this in place of the metadata. No input is always needed."""
        metadata = self.metadata()

        def described(tensor: dict[str, Any]) -> dict[str, Any]:
            datatype = _TRITON_NAMES.get(tensor["datatype"], tensor["datatype"])
            return {
                "name": tensor["name"],
                "data_type": f"TYPE_{datatype}",
                "dims": tensor["shape"],
            }

        return {
            "name": self._name,
            "platform": metadata["platform"],
            "backend": "rgat_bench",
            "max_batch_size": 0,
            "input": [described(each) | {"optional": True} for each in metadata["inputs"]],
            "output": list(map(described, metadata["outputs"])),
        }

    def _warm_up(self) -> None:
        """Compiles all that a request may need, and keeps the candidates' embeddings."""
        engine = self.engine
        choices = engine.choices
        first = np.zeros(1, np.int64)
        wanted: list[Wanted | None] = [None]
        if choices.given.asks_for_links or choices.inputs.is_its_own_encoder:
            engine.answer(Request(np.zeros((1, 2), np.int64), wanted=PairScores()))
            if choices.links.decoder and choices.links.outputs == 1:
                wanted.append(BestTargets(1, candidates=self.questions.usual_candidates))
        change = self._some_change()
        # With additions, a model that keeps its output makes a whole pass, and compiles nothing.
        for additions in [None] if choices.keeps_output else [None, change]:
            for each in wanted:
                engine.answer(Request(first, additions=additions, wanted=each))

    def _some_change(self) -> Additions:
        shape = self.questions.shape
        counts = shape.node_counts
        relations = [r for r in shape.schema.relations if counts[r.source] and counts[r.target]]
        zeros: dict[str, dict] = {}
        for (owner, name), rows in shape.attributes.items():
            if owner in relations:
                zeros.setdefault(name, {})[owner] = np.zeros((1, *rows.shape[1:]))
        given = GivenChange(None, dict.fromkeys(relations, np.zeros((2, 1), np.int64)), zeros)
        return shape.additions(given, self.engine.node_type, counts)
