"""Runs a model in DGL's stock layers under `HeteroGraphConv`, on blocks."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.capabilities import Capabilities, Request
from rgat_bench.devices import GPU
from rgat_bench.errors import InputError
from rgat_bench.graph.features import DTYPES
from rgat_bench.graph.formats import FEATURE_FORMATS, FLOAT_FORMATS
from rgat_bench.graph.topology import Relation
from rgat_bench.models.forward import RowsByType, normalised_weights, run_layers
from rgat_bench.models.layers import Aggregator, Network, Term, relation_terms
from rgat_bench.sampling.registry import importing_dgl
from rgat_bench.sampling.subgraph import Subgraph
from rgat_bench.timeline import LAYER_NAMES

with importing_dgl():
    import dgl
    from dgl.nn import GATConv, GraphConv, HeteroGraphConv


class DglModel:
    """Identifies a layer's relations by number, because their names need not be unique."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._terms = [relation_terms(layer) for layer in network.layers]
        self._convolutions = [
            HeteroGraphConv({str(n): _StockLayer(t) for n, t in enumerate(terms.values())}).eval()
            for terms in self._terms
        ]
        for layer, terms in zip(self._convolutions, self._terms, strict=True):
            LAYER_NAMES.update(zip(layer.mods.values(), map(str, terms), strict=True))

    def __call__(self, subgraph: Subgraph, features: RowsByType, seed_type: str) -> Tensor:
        def pass_messages(number: int, hops: int, h: RowsByType) -> RowsByType:
            if not (terms := self._terms[number]):
                return {}
            weights = {
                str(n): {"edge_weight": normalised_weights(subgraph, r, hops).to(h[r.source])}
                for n, (r, term) in enumerate(terms.items())
                if term.aggregator == Aggregator.NORMALISED
            }
            block = _block(subgraph, terms, hops).to(h[seed_type].device)
            return self._convolutions[number](block, h, mod_kwargs=weights)

        return run_layers(self._network, subgraph.reached, features, seed_type, pass_messages)


def _require_cuda_build(request: Request) -> None:
    try:
        dgl.graph(([0], [0])).to(request.device)
    except dgl.DGLError:
        raise InputError("this DGL was built without CUDA; give --device cpu") from None


class DglBackend(Backend):
    capabilities = (
        Capabilities(dtypes=["fp32", "bf16"], feature_dtypes=FEATURE_FORMATS),
        Capabilities(
            devices=[GPU],
            dtypes=FLOAT_FORMATS,
            feature_dtypes=FEATURE_FORMATS,
            check=_require_cuda_build,
        ),
    )

    def __init__(self, workload: Workload) -> None:
        self._workload, self._dtype = workload, DTYPES[workload.dtype]
        network = workload.model.frozen_network()
        self._model = DglModel(network.map(lambda t: t.to(workload.device, self._dtype)))
        self._features = workload.stored_features()

    @torch.no_grad()
    def predict(self, seeds: np.ndarray) -> Tensor:
        work = self._workload
        (batch,) = work.sampler.load(seeds, len(seeds), self._features, work.device, work.stopwatch)
        with work.stopwatch("infer"):
            rows = {name: table.decoded(self._dtype) for name, table in batch.features.items()}
            return self._model(batch.subgraph, rows, work.sampler.seed_type).cpu()

    def describe(self) -> dict[str, str]:
        return {"dgl": dgl.__version__}


class _StockLayer(nn.Module):
    """Wraps DGL's layer for a term. `run_layers` applies the bias and the root weight."""

    def __init__(self, term: Term) -> None:
        super().__init__()
        outputs, inputs = term.weights.shape
        common = {"bias": False, "allow_zero_in_degree": True}
        if attention := term.attention:
            heads, head_width = attention.source.shape
            state = {"attn_l": attention.source[None], "attn_r": attention.target[None]}
            if attention.target_weights is None:
                widths: int | tuple[int, int] = inputs
                state["fc.weight"] = term.weights
            else:
                widths = inputs, attention.target_weights.shape[1]
                state |= {"fc_src.weight": term.weights, "fc_dst.weight": attention.target_weights}
            layer = GATConv(widths, head_width, heads, negative_slope=attention.slope, **common)
        else:
            norm = "right" if term.aggregator == Aggregator.MEAN else "none"
            layer, state = GraphConv(inputs, outputs, norm, **common), {"weight": term.weights.T}
        layer.to(term.weights).load_state_dict(state)
        self.layer = layer

    def forward(
        self, graph: dgl.DGLGraph, rows: tuple[Tensor, Tensor], **weights: Tensor
    ) -> Tensor:
        return self.layer(graph, rows, **weights).flatten(1)


def _block(subgraph: Subgraph, relations: Collection[Relation], hops: int) -> dgl.DGLGraph:
    """Builds a block from the sampled edges into the nodes within `hops` hops."""
    edges = {
        (r.source, str(n), r.target): tuple(torch.from_numpy(subgraph.edge_index(r, hops)))
        for n, r in enumerate(relations)
    }
    return dgl.create_block(
        edges,
        num_src_nodes={name: reached[hops + 1] for name, reached in subgraph.reached.items()},
        num_dst_nodes={name: reached[hops] for name, reached in subgraph.reached.items()},
    )
