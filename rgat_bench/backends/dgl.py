"""Runs a model in DGL's stock layers, on blocks."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.capabilities import BackendConfig, Capabilities
from rgat_bench.errors import InputError
from rgat_bench.graph.features import DTYPES
from rgat_bench.graph.formats import FEATURE_FORMATS, FLOAT_FORMATS
from rgat_bench.host.devices import GPU
from rgat_bench.network.description import BASIC_OPERATIONS, WIRINGS, Aggregator, Network, Term
from rgat_bench.network.edges import TermEdges
from rgat_bench.network.interpreter import RowsByType, run_on_subgraph
from rgat_bench.network.rowwise import ROW_OPERATIONS
from rgat_bench.records.results import Optimisation
from rgat_bench.sampling.registry import importing_dgl
from rgat_bench.sampling.subgraph import Subgraph

with importing_dgl():
    import dgl
    from dgl.nn import GATConv, GraphConv


_ON_CPU = Capabilities(
    dtypes=["fp32", "bf16"],
    feature_dtypes=FEATURE_FORMATS,
    operations={*BASIC_OPERATIONS, *WIRINGS, *ROW_OPERATIONS},
    needs_network=True,
)
_NORMS = {Aggregator.SUM: "none", Aggregator.MEAN: "right", Aggregator.NORMALISED: "none"}


class DglModel:
    def __init__(self, network: Network, seed_type: str) -> None:
        self._network = network
        self._seed_type = seed_type
        terms = (term for update in network.updates(seed_type).values() for term in update.terms)
        self._layers = {id(term): _stock_layer(term) for term in terms if term.relation}

    def __call__(self, subgraph: Subgraph, features: RowsByType) -> Tensor:
        return run_on_subgraph(self._network, subgraph, features, self._seed_type, self._convolve)

    def _convolve(self, term: Term, edges: TermEdges, sources: Tensor, targets: Tensor) -> Tensor:
        block = dgl.create_block(tuple(edges.ends), len(sources), len(targets))
        weights = {} if edges.weights is None else {"edge_weight": edges.weights.to(sources)}
        return self._layers[id(term)](block, (sources, targets), **weights).flatten(1)


def _require_cuda_build(config: BackendConfig) -> None:
    try:
        dgl.graph(([0], [0])).to(config.device)
    except dgl.DGLError:
        raise InputError("this DGL was built without CUDA; give --device cpu") from None


class DglBackend(Backend):
    capabilities = (
        _ON_CPU,
        replace(_ON_CPU, devices=[GPU], dtypes=FLOAT_FORMATS, check=_require_cuda_build),
    )

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._dtype = DTYPES[workload.dtype]
        network = workload.model.frozen_network().map(lambda t: t.to(workload.device, self._dtype))
        self._model = DglModel(network, workload.sampler.seed_type)
        self._features = workload.stored_features()

    @torch.no_grad()
    def predict(self, seeds: np.ndarray) -> Tensor:
        work = self._workload
        (batch,) = work.sampler.load(seeds, len(seeds), self._features, work.device, work.stopwatch)
        with work.stopwatch("infer"):
            rows = {name: table.decoded(self._dtype) for name, table in batch.features.items()}
            return self._model(batch.subgraph, rows).cpu()

    def optimisations(self) -> list[Optimisation]:
        return []

    def describe(self) -> dict[str, str]:
        return {"dgl": dgl.__version__}


def _stock_layer(term: Term) -> nn.Module:
    """The interpreter applies the bias and the root weight."""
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
        norm = _NORMS[term.aggregator]
        layer = GraphConv(inputs, outputs, norm, **common)
        state = {"weight": term.weights.T}
    layer.to(term.weights).load_state_dict(state)
    return layer.eval()
