"""Serves a model's logits in the caller's own process, from an engine and without LoadGen."""

import weakref
from collections.abc import Iterable
from numbers import Integral
from threading import main_thread
from typing import Any

import numpy as np
import torch

from rgat_bench.backends.registry import BackendSettings
from rgat_bench.datasets.own_ids import OwnIds, checked_additions
from rgat_bench.datasets.registry import DataSettings, IdSettings, LinkSettings, TimeSettings
from rgat_bench.engine.changes import Checked, NewRows
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.requests import Request
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings, MachineSettings, OutputSettings
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.links import NO_TARGET, RANKED, BestTargets, PairScores
from rgat_bench.graph.shape import GivenChange, GraphShape
from rgat_bench.host.devices import GPU, is_gpu, on_the_first_gpu
from rgat_bench.host.limits import require_memory
from rgat_bench.models.base import Model
from rgat_bench.models.links import ONLY_SCORES
from rgat_bench.models.registry import ModelSettings
from rgat_bench.network.printer import network_as_text
from rgat_bench.options.keywords import in_keywords, takes_options
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, BatchSize, Settings, option
from rgat_bench.sampling.settings import SamplingSettings

_SURELY_FREE_BYTES = 16 << 20


class PredictorSettings(Settings):
    data: DataSettings
    model: ModelSettings
    sampling: SamplingSettings
    machine: MachineSettings
    backend: BackendSettings
    outputs: OutputSettings
    ids: IdSettings
    links: LinkSettings
    times: TimeSettings
    max_batchsize: BatchSize = option(DEFAULT_BATCH_SIZE, "the most ids that are sampled together")


class Predictor:
    """Gives a model's outputs for a graph's nodes or links. Several threads may call it at once."""

    backend: str
    """The name of the backend that was chosen, such as "fused" or "pyg"."""
    fallback_reason: str | None
    """Says why the GPU's kernels could not be used, if `pyg` has taken over from them."""
    plan: str
    """Is "subgraph", or "whole graph" if the model is not known to be local."""
    plan_reason: str | None
    """Names the layer that needs the whole graph, and says why."""

    @takes_options(PredictorSettings, "dataset_path")
    def __init__(self, **options: Any) -> None:
        """Loads the graph and the model, and prepares the backend."""
        settings = PredictorSettings.of(options)
        if is_gpu(device := settings.machine.device) and device not in (GPU, f"{GPU}:0"):
            raise InputError(
                f"a Predictor uses the first GPU; set CUDA_VISIBLE_DEVICES for {device}"
            )
        own = {"max_batchsize": settings.max_batchsize, "offers_every_task": True}
        # Other threads could not write to buffers that were made in inference mode.
        with torch.inference_mode(False), on_the_first_gpu():
            choices = resolve(EngineSettings.of(settings.given() | own))
            own_ids = OwnIds(
                choices.dataset, settings.ids.id_attribute, choices.dataset.node_counts
            )
            own_ids.prepare_to_read()
            self._engine = engine = Engine(choices, own_ids=own_ids)
        choices = engine.choices
        self._model = choices.model
        self._shape = GraphShape(
            choices.dataset, self._model.attributes, self._model.learned_rows()
        )
        self._gives_only_scores = choices.inputs.gives_only_scores
        self.backend = str(choices.backend_name)
        self.fallback_reason = choices.fallback_reason
        self.plan = self._model.plan
        self.plan_reason = self._model.plan_reason
        weakref.finalize(self, _close_abandoned, engine)

    @property
    def network(self) -> str:
        """Shows the layers that the model became, or names the one that was not recognised."""
        model = self._model
        if model.obstacle:
            return f"The model runs as it is, because {model.obstacle}."
        return network_as_text(model.as_network(), self._engine.node_type)

    def predict(
        self,
        ids: Any = None,
        *,
        node_type: str | None = None,
        time: Any = None,
        new_nodes: Any = None,
        new_edges: Any = None,
        new_attributes: Any = None,
        new_ids: Any = None,
        add_reverse: bool = False,
    ) -> torch.Tensor:
        """Returns a row of fp32 outputs, on the CPU, for each id or node of a mask, or for all.

        `new_nodes` has rows of features and `new_edges` is an edge index, or they are dicts of
        those by type and relation. They are added for this call alone, and numbered after the rest.
        `new_attributes` has their rows of each other attribute that the model reads, by its name.
        With `id_attribute`, `new_ids` has the new nodes' own ids. `add_reverse` also adds each
        edge's mirror. With `time_attribute`, `time` is one time, or one for each id.
        """
        node_type = self._checked_type(node_type)
        if self._gives_only_scores:
            raise InputError(ONLY_SCORES)
        own_ids, additions = self._engine.own_ids, None
        if not (new_nodes is new_edges is new_attributes is new_ids is None):
            given = GivenChange(new_nodes, new_edges, new_attributes, new_ids, add_reverse)
            own_ids, additions = self._added(node_type, [self._engine.model_for(node_type)], given)
        request = Request(_nodes(own_ids, ids, node_type), node_type, additions)
        return torch.from_numpy(self._answer(request, time))

    def score(
        self,
        pairs: Any,
        *,
        time: Any = None,
        new_nodes: Any = None,
        new_edges: Any = None,
        new_attributes: Any = None,
        new_ids: Any = None,
        add_reverse: bool = False,
    ) -> torch.Tensor:
        """Takes sources above targets, as [2, n]. Returns fp32 scores [n], or [n, outputs].

        The other arguments are those of `predict`, and new rows that are not in a dict are sources.
        """
        given = GivenChange(new_nodes, new_edges, new_attributes, new_ids, add_reverse)
        own_ids, additions = self._added_for_links(given)
        ends = own_ids.pairs(pairs, self._engine.choices.links.relation, "pairs")
        scores = self._answer(Request(ends.T, additions=additions, wanted=PairScores()), time)
        return torch.from_numpy(scores[:, 0] if scores.shape[1] == 1 else scores)

    def recommend(
        self,
        ids: Any = None,
        k: int = 10,
        *,
        candidates: Any = None,
        include_known: bool = False,
        time: Any = None,
        new_nodes: Any = None,
        new_edges: Any = None,
        new_attributes: Any = None,
        new_ids: Any = None,
        add_reverse: bool = False,
    ) -> tuple[Any, torch.Tensor]:
        """Returns each source's best targets and their scores, as int64 and fp32 [n, k].

        It leaves out a source's present neighbours and the source itself, unless `include_known`.
        A place that cannot be filled has -1 and -inf. If your own ids are text, the targets are a
        NumPy array of those, with None for such a place. The other arguments are those of `score`.
        """
        given = GivenChange(new_nodes, new_edges, new_attributes, new_ids, add_reverse)
        own_ids, additions = self._added_for_links(given)
        links = self._engine.choices.links
        links.require_one_output()
        if isinstance(k, bool) or not isinstance(k, Integral) or k < 1:
            raise InputError(f"k must be a whole number of at least 1, not {k!r}")
        source, _, target = links.relation
        sources = _nodes(own_ids, ids, source)
        if (size := 3 * RANKED.itemsize * len(sources) * int(k)) > _SURELY_FREE_BYTES:
            require_memory(size, f"finding {k:,} targets for each of {len(sources):,} sources")
        if candidates is not None:
            candidates = own_ids.nodes(candidates, target, "candidates")
        wanted = BestTargets(int(k), bool(include_known), candidates)
        best = self._answer(Request(sources, additions=additions, wanted=wanted), time)
        return _as_targets(own_ids, best["target"], target), torch.from_numpy(best["score"].copy())

    def add(
        self,
        *,
        new_nodes: Any = None,
        new_edges: Any = None,
        new_attributes: Any = None,
        new_ids: Any = None,
        add_reverse: bool = False,
    ) -> torch.Tensor | dict[str, torch.Tensor]:
        """Adds nodes and edges for all later calls, each of which sees all of them or none.

        The arguments are those of `predict`. Returns the new nodes' numbers, by type if
        `new_nodes` is a dict.
        """
        change = self._change(
            GivenChange(new_nodes, new_edges, new_attributes, new_ids, add_reverse)
        )

        def numbers(name: str) -> torch.Tensor:
            return torch.from_numpy(np.arange(change.first_counts[name], change.node_counts[name]))

        is_by_type = isinstance(new_nodes, dict)
        return {t: numbers(t) for t in new_nodes} if is_by_type else numbers(self._engine.node_type)

    def remove_edges(self, edges: Any, *, add_reverse: bool = False) -> None:
        """Removes every edge between these pairs, which are an edge index or a dict of those."""
        self._change(GivenChange(removed=edges, add_reverse=add_reverse))

    def update(self, ids: Any, rows: Any, *, node_type: str | None = None) -> None:
        """Replaces these nodes' features for later calls. A call sees all of an update or none."""
        node_type = self._checked_type(node_type)
        nodes = self._engine.own_ids.nodes(ids, node_type, "ids")
        self._engine.update(NewRows(node_type, nodes, self._shape.rows_for(node_type, nodes, rows)))

    def close(self) -> None:
        """Waits for the calls in progress, and stops the backend."""
        self._engine.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        choices = self._engine.choices
        summary = f"{self.backend} on {choices.device}, {choices.config.dtype}"
        count = self._engine.own_ids.node_counts[self._engine.node_type]
        return f"<Predictor: {summary}, for {count:,} {self._engine.node_type} ids>"

    def _answer(self, request: Request, time: Any) -> np.ndarray:
        if time is not None:
            if not (clock := self._shape.clock):
                raise InputError("`time` needs a Predictor that was opened with `time_attribute`")
            request.times = clock.asked(time, len(request.ids))
        return self._engine.answer(request)

    def _change(self, given: GivenChange) -> Additions:
        node_type = self._checked_type(None)
        engine = self._engine
        shape = self._shape

        def check(own_ids: OwnIds) -> Checked:
            checked = checked_additions(shape, own_ids, node_type, given)
            engine.changes.require_fit(checked[0])
            return checked

        return engine.add(check)

    def _added_for_links(self, given: GivenChange) -> tuple[OwnIds, Additions | None]:
        choices = self._engine.choices
        if isinstance(links := choices.inputs.links, str):
            raise InputError(in_keywords(links))
        source = self._checked_type(links.relation.source)
        if given.nodes is given.edges is given.attributes is given.ids is None:
            return self._engine.own_ids, None
        return self._added(source, choices.inputs.encoders, given)

    def _added(
        self, node_type: str, models: Iterable[Model], given: GivenChange
    ) -> tuple[OwnIds, Additions]:
        additions, own_ids = checked_additions(self._shape, self._engine.own_ids, node_type, given)
        for model in models:
            model.require_additions(additions)
        return own_ids, additions

    def _checked_type(self, node_type: str | None) -> str:
        if self._engine.is_closed:
            raise InputError("this Predictor has been closed")
        if node_type is None:
            return self._engine.node_type
        self._shape.require_type(node_type)
        return node_type


def _nodes(own_ids: OwnIds, ids: Any, node_type: str) -> np.ndarray:
    if ids is None:
        return np.arange(own_ids.node_counts[node_type])
    return own_ids.nodes(ids, node_type, "ids")


def _as_targets(own_ids: OwnIds, numbers: np.ndarray, node_type: str) -> Any:
    if node_type not in own_ids.named_types:
        return torch.from_numpy(numbers.copy())
    ids = own_ids.ids_of(numbers, node_type)
    if ids.dtype.kind in "iu" and ids.max(initial=0) < 2**63:
        return torch.from_numpy(np.where(numbers == NO_TARGET, NO_TARGET, ids.astype(np.int64)))
    return np.where(numbers == NO_TARGET, np.array(None), ids.astype(object))


def _close_abandoned(engine: Engine) -> None:
    """The garbage collector may run on a thread that closing waits for, so only an exit waits."""
    engine.close(waits=not main_thread().is_alive())
