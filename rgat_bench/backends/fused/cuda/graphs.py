"""Puts the graph where the GPU's sampler can read it: on the GPU, or in pinned host memory."""

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.peers import Peers, block_size, divided
from rgat_bench.backends.pinning import pinned_copy
from rgat_bench.graph.features import tensor_over
from rgat_bench.graph.topology import Graph, Relation
from rgat_bench.host.devices import is_gpu
from rgat_bench.host.limits import require_memory

DeviceGraph = dict[Relation, tuple[Tensor, Tensor]]
"""Each relation's offsets and sources."""
_WHAT = "a pinned copy of the graph"


def graph_bytes(graph: Graph) -> int:
    return sum(array.nbytes for pair in graph.adjacency.values() for array in pair)


def place_graph(graph: Graph, device: str, on_gpu: bool, peers: Peers | None = None) -> DeviceGraph:
    """Workers that are peers share one pinned copy."""
    arrays = {
        (relation, half): array if len(array) else np.zeros(1, array.dtype)  # to have an address
        for relation, pair in graph.adjacency.items()
        for half, array in enumerate(pair)
    }
    if on_gpu:
        placed = {key: tensor_over(array).to(device) for key, array in arrays.items()}
    elif peers:
        placed = _pinned_once({key: tensor_over(array) for key, array in arrays.items()}, peers)
    else:
        require_memory(graph_bytes(graph), _WHAT)
        placed = {
            key: pinned_copy(array, _WHAT) if is_gpu(device) else tensor_over(array)
            for key, array in arrays.items()
        }
    return {relation: (placed[relation, 0], placed[relation, 1]) for relation in graph.adjacency}


def _pinned_once(tensors: dict[tuple, Tensor], peers: Peers) -> dict[tuple, Tensor]:
    sizes = {key: tensor.nbytes for key, tensor in tensors.items()}
    member = peers.member
    pieces = divided(peers.on_the_host(block_size(sizes), _WHAT), sizes)
    shared = {key: pieces[key].view(tensor.dtype) for key, tensor in tensors.items()}
    for key, tensor in tensors.items():
        target, source = (torch.tensor_split(t, member.worker_count) for t in (shared[key], tensor))
        target[member.number].copy_(source[member.number])
    peers.wait_for_all()
    return shared
