"""Presents a user's module as a model, with its stages if they could be recognised."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from rgat_bench.devices import CPU
from rgat_bench.errors import InputError
from rgat_bench.graph.topology import Relation, Schema
from rgat_bench.models.base import Model, Shape
from rgat_bench.models.forward import run_stages
from rgat_bench.models.layers import Network, map_tensors
from rgat_bench.models.modules.algebra import UnsupportedError
from rgat_bench.models.modules.calling import Caller
from rgat_bench.models.modules.fitting import fit_caller
from rgat_bench.models.modules.loading import weights_digest
from rgat_bench.models.modules.probes import Probe, agree, measure_reach
from rgat_bench.models.modules.tracing import trace
from rgat_bench.models.stages import Stage, hops_needed, network_of, weighs_by_degree
from rgat_bench.progress import log
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph
from rgat_bench.settings import EVERY_EDGE, MAX_HOPS
from rgat_bench.timeline import LAYER_NAMES

# The sizes differ, so that a constant which came from the number of nodes fails the check.
_TRACED_NODES, _CHECKED_NODES = 11, (7, 60)


class AdoptedModule(Model):
    @torch.no_grad()
    def __init__(
        self,
        module: nn.Module,
        schema: Schema,
        featureless: frozenset[str] = frozenset(),
        fanouts: tuple[int, ...] | None = None,
    ) -> None:
        """Takes a copy that `load_module` made. Without fan-outs, it keeps every edge."""
        caller = fit_caller(module, schema, featureless)
        hops, is_local, extra_hops, reads_outgoing_edges = measure_reach(caller, schema)
        if not is_local:
            log.warning(
                "The model reads nodes that no edges lead from, as a norm over the whole graph or "
                "a reversed flow does, so a node's answer depends on the rest of its batch."
            )
        if reads_outgoing_edges:
            log.warning(
                "The model counts outgoing edges, and sampling follows incoming ones. Its answers "
                "are the whole graph's only if that is undirected and every edge is kept."
            )
        try:
            stages, obstacle = _checked_stages(caller, schema), None
            hops, extra_hops = hops_needed(stages), int(weighs_by_degree(stages))
        except UnsupportedError as error:
            stages, obstacle = [], str(error)
        fanouts = _fitting_fanouts(fanouts, hops)
        outputs = Probe.random(schema, _TRACED_NODES).given_to(caller).shape[1]
        shape = Shape(schema.widths[schema.seed_type], outputs, 0, 0, len(fanouts))
        super().__init__(schema, shape)
        self.module, self.fanouts, self._extra_hops = module, fanouts, extra_hops
        self.obstacle, self.weights_digest = obstacle, weights_digest(module)
        kinds = (type(m).__name__ for m in module.modules() if isinstance(m, MessagePassing))
        self.convolution_names = tuple(dict.fromkeys(kinds))
        self._caller, self._stages = caller, map_tensors(stages, Tensor.float)
        self._exact_stages: list[Stage] = []
        is_one_layer_a_hop = stages and hops == len(fanouts)
        self._network = network_of(self._stages, schema) if is_one_layer_a_hop else None

    @property
    def has_network(self) -> bool:
        return self._network is not None

    def weighs_by_degree(self) -> bool:
        return self._extra_hops > 0

    def stages(self) -> list[Stage]:
        if self.obstacle:
            raise InputError(f"the fused kernels cannot run the model: {self.obstacle}")
        return self._stages

    def as_network(self) -> Network:
        if not self._network:
            raise InputError(
                "this backend runs only plain layers, one for each hop; give --backend fused or pyg"
            )
        return self._network

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        if self._exact_stages:
            return run_stages(self._exact_stages, subgraph, features)
        device = features[seed_type].device
        edges = {r: torch.from_numpy(e.edge_index()).to(device) for r, e in subgraph.edges.items()}
        return _run_as_it_is(self._caller, subgraph.seeds(seed_type), features, edges)

    def sampler_for(self, sampler: NeighbourSampler) -> NeighbourSampler:
        """A module that counts degrees in its subgraph needs the furthest nodes' edges too."""
        if self._extra_hops and sampler.keeps_every_edge and not self._exact_stages:
            return replace(sampler, fanouts=sampler.fanouts + (EVERY_EDGE,) * self._extra_hops)
        return sampler

    def in_float64(self, as_it_is: bool) -> "AdoptedModule":
        """The module itself cannot take the whole graph's degrees, so there its stages stand in."""
        plain = copy.copy(self)
        plain._caller = self._caller._replace(module=copy.deepcopy(self.module).double())
        if self._extra_hops and not as_it_is:
            plain._exact_stages = map_tensors(self._stages, Tensor.double)
        plain.depends_only_on_reach = not (self.obstacle or (self._extra_hops and as_it_is))
        return plain

    def as_it_is(self, device: str, dtype: torch.dtype) -> Callable[..., Tensor]:
        """Returns a function of a subgraph's seeds, its features and its edge indices."""
        module = self.module
        if (device, dtype) != (CPU, torch.float32):
            module = copy.deepcopy(module).to(device, dtype)
        for name, layer in module.named_modules():
            if isinstance(layer, MessagePassing):
                LAYER_NAMES[layer] = f"{name} ({type(layer).__name__})"
        return partial(_run_as_it_is, self._caller._replace(module=module))


def _run_as_it_is(
    caller: Caller,
    seeds: np.ndarray,
    x: Mapping[str, Tensor],
    edge_index: Mapping[Relation, Tensor],
) -> Tensor:
    """Runs the module on the whole subgraph, as it would run on a batch of `NeighborLoader`."""
    seed_type = caller.seed_type
    _, firsts, copies = np.unique(seeds, return_index=True, return_inverse=True)
    if len(firsts) < len(seeds):
        # The second row of a repeated seed would change degrees, and hide a self-loop.
        is_first = torch.ones(len(x[seed_type]), dtype=torch.bool, device=x[seed_type].device)
        is_first[np.setdiff1d(np.arange(len(seeds)), firsts)] = False
        edge_index = {
            r: edges[:, is_first[edges[1]]] if r.target == seed_type else edges
            for r, edges in edge_index.items()
        }
    return caller(x, edge_index)[firsts[copies]]


def _checked_stages(caller: Caller, schema: Schema) -> list[Stage]:
    """Traces the module on one graph, and compares the stages with the module on others."""
    stages = trace(caller, *Probe.random(schema, _TRACED_NODES))
    for nodes in _CHECKED_NODES:
        probe = Probe.random(schema, nodes, is_signed=True)
        features = {name: rows.double() for name, rows in probe.x.items()}
        found = run_stages(stages, probe.as_subgraph(hops_needed(stages)), features)
        expected = probe.given_to(caller)
        if not (expected.isfinite().all() and agree(found, expected)):
            raise UnsupportedError("its output differs from what its layers seem to compute")
    return stages


def _fitting_fanouts(fanouts: tuple[int, ...] | None, hops: int | None) -> tuple[int, ...]:
    if hops is None:
        if not fanouts:
            raise InputError("give --fanouts, with one number for each layer of the model")
        return fanouts
    if hops > MAX_HOPS:
        raise InputError(f"the model reads more than {MAX_HOPS} hops, which is the sampler's limit")
    if fanouts and len(fanouts) < hops:
        raise InputError(
            f"the model has {hops} layers that pass messages, so --fanouts needs {hops} numbers, "
            f"not {len(fanouts)}"
        )
    return fanouts or (EVERY_EDGE,) * max(1, hops)
