"""Runs a user's module as it is, or one of our models in PyG's stock layers: the baseline."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
import torch_geometric
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GCNConv, HeteroConv, SAGEConv

from rgat_bench.backends.base import SubgraphBackend, Workload
from rgat_bench.backends.capabilities import Capabilities
from rgat_bench.backends.placement import (
    PlacedTable,
    describe_placement,
    index_bytes,
    memory_budget,
    place_features,
)
from rgat_bench.backends.streams import BatchStream, Pool, pinned
from rgat_bench.devices import GPU, is_gpu
from rgat_bench.errors import RunError
from rgat_bench.graph.features import DTYPES, FeatureTable, row_bytes
from rgat_bench.graph.formats import FEATURE_FORMATS, FLOAT_FORMATS
from rgat_bench.graph.topology import Relation
from rgat_bench.models.forward import RowsByType, normalised_weights, run_layers
from rgat_bench.models.layers import Aggregator, Network, Term, relation_terms
from rgat_bench.models.modules.adopted import AdoptedModule
from rgat_bench.progress import log
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph
from rgat_bench.timeline import LAYER_NAMES

_STREAMS = 2  # one copies while the other computes
_MAX_GPU_THREADS = 8  # the others sample meanwhile, on the CPU
_ON_CPU = Capabilities(dtypes=FLOAT_FORMATS, feature_dtypes=FEATURE_FORMATS, shards_features=True)


class PygModel:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._terms = [relation_terms(layer) for layer in network.layers]
        with warnings.catch_warnings():  # the layer loop updates the types that no edge reaches
            warnings.filterwarnings("ignore", "There exist node types")
            self._convolutions = [
                HeteroConv({tuple(r): _convolution(term) for r, term in terms.items()}).eval()
                for terms in self._terms
            ]
        for layer in self._convolutions:
            LAYER_NAMES.update({conv: " ".join(key) for key, conv in layer.convs.items()})

    def __call__(
        self, subgraph: Subgraph, x: RowsByType, edge_index: dict[Relation, Tensor], seed_type: str
    ) -> Tensor:
        def pass_messages(number: int, hops: int, h: RowsByType) -> RowsByType:
            counts = {name: reached[hops] for name, reached in subgraph.reached.items()}
            live = {r: term for r, term in self._terms[number].items() if counts[r.target]}
            weights = {
                r: normalised_weights(subgraph, r, hops).to(h[r.source])
                for r, term in live.items()
                if term.aggregator == Aggregator.NORMALISED
            }
            return self._convolutions[number](
                {r: (h[r.source], h[r.target][: counts[r.target]]) for r in live},
                {r: edge_index[r][:, : len(subgraph.edges_within(r, hops).sources)] for r in live},
                edge_weight_dict=weights,
            )

        return run_layers(self._network, subgraph, x, seed_type, pass_messages)


class PygBackend(SubgraphBackend):
    capabilities = _ON_CPU, replace(_ON_CPU, devices=[GPU], shards_features=False)

    def __init__(self, workload: Workload) -> None:
        self._workload, self._dtype = workload, DTYPES[workload.dtype]
        self._model, self._sampler = _model_and_sampler(workload)
        self._description = {"torch_geometric": torch_geometric.__version__}
        self._features: Mapping[str, FeatureTable | PlacedTable]
        if is_gpu(workload.device):
            self._features = placed = _place(workload)
            self._description["features"] = describe_placement(placed)
            self._description["feature_dtype"] = workload.feature_dtype or workload.dtype
            self.concurrency = min(workload.threads, _MAX_GPU_THREADS)
        else:
            self._features = workload.stored_features()
        self._streams = Pool(
            BatchStream(workload.device, workload.stopwatch) for _ in range(_STREAMS)
        )

    def predict(self, seeds: np.ndarray) -> Tensor:
        if (logits := self._logits_if_they_fit(seeds)) is not None:
            return logits
        size = len(seeds) // 2
        while size and self._logits_if_they_fit(seeds[:size]) is None:
            size //= 2
        remedy = (
            f"--max-batchsize {max(1, size // _STREAMS)} would" if size else "nor does one sample"
        )
        raise RunError(f"a batch of {len(seeds):,} does not fit in GPU memory; {remedy}")

    def describe(self) -> dict[str, str]:
        return self._description

    def _logits_if_they_fit(self, seeds: np.ndarray) -> Tensor | None:
        with self._workload.stopwatch("sample"):
            subgraph = self._sampler.sample(seeds)
        with suppress(torch.cuda.OutOfMemoryError):
            return self.infer(subgraph)
        return None

    @torch.inference_mode()
    def infer(self, subgraph: Subgraph) -> Tensor:
        sampler, device = self._workload.sampler, self._workload.device
        with self._workload.stopwatch("sample"):
            edges = {r: pinned(e.edge_index(), device) for r, e in subgraph.edges.items()}
            nodes = {name: pinned(ids, device) for name, ids in subgraph.nodes.items()}
        with self._streams.take() as stream, stream.batch():
            with stream.stage("fetch"):
                edge_index = {r: e.to(device, non_blocking=True) for r, e in edges.items()}
                x = {
                    name: self._features[name].read(ids.to(device, non_blocking=True), self._dtype)
                    for name, ids in nodes.items()
                }
            with stream.stage("infer"):
                return self._model(subgraph, x, edge_index, sampler.seed_type)


def _model_and_sampler(workload: Workload) -> tuple[Callable[..., Tensor], NeighbourSampler]:
    model, sampler, dtype = workload.model, workload.sampler, DTYPES[workload.dtype]
    if not isinstance(model, AdoptedModule):
        return PygModel(model.frozen_network().map(lambda t: t.to(workload.device, dtype))), sampler
    if model.weighs_by_degree() and not sampler.keeps_every_edge:
        log.warning(
            "On pyg, the model counts degrees in each sampled subgraph, not in the whole graph. "
            "Fan-outs of -1 give the whole graph's answers."
        )
    return model.as_it_is(workload.device, dtype), model.sampler_for(sampler)


def _place(workload: Workload) -> dict[str, PlacedTable]:
    """Places the features, and leaves half of the GPU's memory for PyG's activations."""
    width = max(table.width for table in workload.features.values())
    dtype = DTYPES[workload.feature_dtype or workload.dtype]
    room = memory_budget(workload) // 2 - index_bytes(workload.sampler.graph)
    return place_features(workload, width, dtype, room // row_bytes(width, dtype), {})


class _TargetsOnly(nn.Module):
    """`GCNConv` takes one set of nodes, so this keeps the rows of those that are targets."""

    def __init__(self, convolution: GCNConv) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_weight: Tensor) -> Tensor:
        return self.convolution(x[0], edge_index, edge_weight)[: len(x[1])]


def _convolution(term: Term) -> nn.Module:
    """Returns PyG's layer for a term. `run_layers` applies the bias and the root weight."""
    outputs, inputs = term.weights.shape
    if attention := term.attention:
        heads, head_width = attention.source.shape
        state = {"att_src": attention.source[None], "att_dst": attention.target[None]}
        if attention.target_weights is None:
            widths: int | tuple[int, int] = inputs
            state["lin.weight"] = term.weights
        else:
            widths = inputs, attention.target_weights.shape[1]
            state |= {"lin_src.weight": term.weights, "lin_dst.weight": attention.target_weights}
        settings = {"negative_slope": attention.slope, "add_self_loops": False, "bias": False}
        layer = GATConv(widths, head_width, heads, **settings)
    elif term.aggregator == Aggregator.NORMALISED:
        layer = _TargetsOnly(GCNConv(inputs, outputs, normalize=False, bias=False))
        state = {"convolution.lin.weight": term.weights}
    else:
        aggregation = term.aggregator.name.lower()
        layer = SAGEConv(inputs, outputs, aggregation, root_weight=False, bias=False)
        state = {"lin_l.weight": term.weights}
    layer.to(term.weights).load_state_dict(state)
    return layer
