"""Confirms what we derive from a module against that module itself, on the user's own graph."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from rgat_bench.datasets.pyg import PygObject
from rgat_bench.datasets.selection import Selection
from rgat_bench.errors import InputError
from rgat_bench.graph.prepared_dataset import Preparation
from rgat_bench.graph.source import GraphSource, evenly_spaced
from rgat_bench.graph.telling import telling_seeds
from rgat_bench.graph.topology import ONLY_TYPE
from rgat_bench.importing.calling import Caller, ModuleError, TooLargeError, users_code
from rgat_bench.importing.own_pass import own_output
from rgat_bench.importing.parts import Part
from rgat_bench.importing.probes import Probe, agree
from rgat_bench.importing.subgraphs import SubgraphRunner
from rgat_bench.importing.whole_graph import WholeGraph
from rgat_bench.options.settings import EVERY_EDGE
from rgat_bench.sampling.sampler import NeighbourSampler

_SPACED_SEEDS, _SEEDS_ALONE = 6, 12
_CHECKING = "it is being checked"


def subgraphs_agree(caller: Caller, part: Probe, expected: Tensor, depth: int) -> bool:
    """Confirms on the user's own rows and edges what the probes have shown."""
    graph = part.as_graph()
    sampler = NeighbourSampler(graph, caller.seed_type, (EVERY_EDGE,) * max(1, depth))
    telling = telling_seeds(graph, caller.seed_type)
    together = np.union1d(telling, evenly_spaced(len(expected), _SPACED_SEEDS))
    runner = SubgraphRunner.of(caller)
    largest = expected.nan_to_num(0, 0, 0).abs().max()
    for seeds in (together, *telling[:_SEEDS_ALONE, None]):
        subgraph = sampler.sample(seeds)
        x = {name: torch.from_numpy(part.x[name].numpy()[i]) for name, i in subgraph.nodes.items()}
        edges = {r: torch.from_numpy(each.edge_index()) for r, each in subgraph.edges.items()}
        try:
            with users_code():
                found = runner.run(seeds, x, edges, subgraph)
        except ModuleError:
            return False
        if not agree(found, expected[seeds], largest=float(largest)):
            return False
    return True


def require_own_answer(caller: Caller, dataset: GraphSource, part: Part | None) -> None:
    """Refuses a module that can tell the graph that we rebuild from the user's own object.

    A part of the object is enough if the module runs on that, and gives the same output.
    """
    if not _may_notice_the_form(caller) or (given := dataset.given_object()) is None:
        return
    if part and not (part.is_whole or caller.own_tables):
        # PyG cannot cut every graph, and not every module takes a part.
        with suppress(InputError):
            with users_code():
                cut = _cut(given, part)
            selection = Selection(caller.seed_type)
            rebuilt = PygObject(cut, "a part", Preparation(self_loops=False), selection)
            attributes = {k: v for k, v in rebuilt.attributes.items() if k in caller.attributes}
            on_part = caller._replace(attributes=attributes)
            is_complete = len(attributes) == len(caller.attributes)
            if is_complete and _gives_own_answer(on_part, rebuilt, cut) is not False:
                return
    with suppress(TooLargeError):
        if _gives_own_answer(caller, dataset, given) is False:
            raise InputError(
                "the model gives another output on your own graph than on its tensors, so it reads "
                "more than the nodes' and edges' attributes; keep any other value in the module"
            )


def is_own_answer(caller: Caller, dataset: GraphSource) -> bool:
    """Says whether the module is seen to give the same on our whole graph as on the user's."""
    with suppress(TooLargeError):
        given = dataset.given_object()
        return given is not None and bool(_gives_own_answer(caller, dataset, given))
    return False


def _gives_own_answer(caller: Caller, dataset: GraphSource, given: Any) -> bool | None:
    """Returns None if the module cannot be called on the user's object."""
    if (expected := own_output(caller, given, _CHECKING)) is None:
        return None
    whole = WholeGraph(dataset, _CHECKING, caller.attributes)
    return agree(whole.output(caller.converted(), whole.readers_of(dataset)), expected)


def _may_notice_the_form(caller: Caller) -> bool:
    """A module that takes only dense tensors is given the same ones on both sides."""
    signature = caller.signature
    return signature.takes_dicts or signature.takes_graph or signature.takes_matrix


def _cut(given: Any, part: Part) -> Any:
    """Keeps the part's nodes, and as many of the edges among them as it can afford."""

    def some_edges(store: Any) -> Tensor:
        share = store.num_edges * part.max_rows // max(1, among.num_edges)
        return torch.from_numpy(evenly_spaced(store.num_edges, max(2, share)))

    ids = {name: torch.from_numpy(each) for name, each in part.nodes.items()}
    if not isinstance(given, HeteroData):
        among = given.subgraph(ids[ONLY_TYPE])
        return among.edge_subgraph(some_edges(among))
    among = given.subgraph(ids)
    return among.edge_subgraph({key: some_edges(store) for key, store in among.edge_items()})
