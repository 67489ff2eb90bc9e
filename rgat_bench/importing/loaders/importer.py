"""Finds which attributes and how many hops a module reads, by trying it on a ladder of nodes."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rgat_bench.errors import InputError
from rgat_bench.graph.clock import ALWAYS
from rgat_bench.graph.source import MATRIX, GraphSource
from rgat_bench.graph.topology import ONLY_TYPE, Graph, compress
from rgat_bench.importing.arguments import Form
from rgat_bench.importing.calling import Caller, ModuleError, users_code
from rgat_bench.importing.fitting import CallOptions
from rgat_bench.importing.loaders.batches import seeds_outputs
from rgat_bench.importing.loaders.plan import LoaderPlan
from rgat_bench.importing.loading import weights_digest
from rgat_bench.importing.plans import Imported
from rgat_bench.importing.probes import agree, spread_rows
from rgat_bench.importing.signatures import Signature
from rgat_bench.options.settings import EVERY_EDGE
from rgat_bench.sampling.sampler import NeighbourSampler

_MOST_HOPS = 12
_RUNGS = 2 * _MOST_HOPS + 8
_SEEDS = np.arange(3)
_ROUNDING = 1e-6


@torch.no_grad()
def import_for_loader(
    module: nn.Module, source: GraphSource, fanouts: tuple[int, ...] | None, options: CallOptions
) -> LoaderPlan:
    if options.layer is not None:
        raise InputError("--layer cannot be used with a model that reads its seeds' times")
    attributes = {key: rows for key, rows in source.attributes.items() if key.name != MATRIX}
    renamed: dict = {name: given or "" for name, given in (options.inputs or {}).items()}
    seed_type = options.node_type or source.schema.seed_type
    caller = Caller(
        module,
        seed_type,
        Signature(renamed, 0, seed_type != ONLY_TYPE),
        Form.of(source),
        {name: source.example_rows(name) for name in source.schema.widths},
        source.form.flat_types,
        output_place=options.output_place,
    )
    caller = _given_only(caller._replace(attributes=attributes), {key.name for key in attributes})
    ladder = _Ladder(source, caller)
    hops = len(fanouts or ()) or _MOST_HOPS + 1
    expected = ladder.outputs(caller, hops)
    for name in sorted({key.name for key in attributes}):
        without = _given_only(caller, {key.name for key in caller.attributes} - {name})
        caller = without if ladder.gives(expected, without, hops) else caller
    if not fanouts:
        enough = (n for n in range(1, hops) if ladder.gives(expected, caller, n))
        if not (hops := next(enough, 0)):
            raise InputError(f"the model reads more than {_MOST_HOPS} hops; give its --fanouts")
    alone = torch.cat([ladder.outputs(caller, hops, seed) for seed in _SEEDS[:, None]])
    imported = Imported(
        caller=caller,
        source=source,
        graph=caller.graph_in(source),
        outputs=expected.shape[1],
        widest_row=0,
        digest=weights_digest(module),
        plan_for_type=partial(_for_type, module, fanouts, options),
    )
    is_local = agree(alone, expected)
    return LoaderPlan(imported, fanouts or (EVERY_EDGE,) * hops, ladder.latest, is_local)


def _for_type(
    module: nn.Module,
    fanouts: tuple[int, ...] | None,
    options: CallOptions,
    node_type: str,
    source: GraphSource,
) -> LoaderPlan:
    return import_for_loader(module, source, fanouts, options._replace(node_type=node_type))


def _given_only(caller: Caller, names: set[str]) -> Caller:
    return caller._replace(
        signature=caller.signature._replace(graph_keys=frozenset({"edge_index", *names})),
        attributes={key: rows for key, rows in caller.attributes.items() if key.name in names},
    )


class _Ladder:
    """In every relation, each node has edges from the next two, so every hop brings new nodes."""

    def __init__(self, source: GraphSource, caller: Caller) -> None:
        self._counts = source.node_counts
        self._x = {name: source.example_rows(name, _RUNGS) for name in self._counts}
        targets = np.arange(_RUNGS - 2).repeat(2)
        edges = compress([(targets + np.resize([1, 2], len(targets)), targets)], _RUNGS)
        self._graph = Graph(
            dict.fromkeys(self._counts, _RUNGS),
            dict.fromkeys(source.schema.relations, edges),
            attributes={
                key: spread_rows(rows, len(targets) if key.is_of_edges else _RUNGS).numpy()
                for key, rows in caller.attributes.items()
            },
            clock=source.clock,
        )
        self.latest = max(int(t.max(initial=ALWAYS)) for t in source.given_times().values())

    def outputs(self, caller: Caller, hops: int, seeds: np.ndarray = _SEEDS) -> Tensor:
        sampler = NeighbourSampler(self._graph, caller.seed_type, (EVERY_EDGE,) * hops, True)
        subgraph = sampler.sample(seeds)
        x = {name: self._x[name][ids] for name, ids in subgraph.nodes.items()}
        # A module may look up a row by `n_id`, and a type may have fewer nodes than the ladder.
        ids = {name: ids % max(1, self._counts[name]) for name, ids in subgraph.nodes.items()}
        with users_code():
            return seeds_outputs(caller, replace(subgraph, nodes=ids), x, self.latest)

    def gives(self, expected: Tensor, caller: Caller, hops: int) -> bool:
        with suppress(ModuleError):
            return agree(self.outputs(caller, hops), expected, _ROUNDING)
        return False
