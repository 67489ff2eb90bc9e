"""Watches a module on small graphs of the user's own rows, and says whether it is local.

Whatever is not known to be local counts as not local, and two graphs of different sizes must make
the module do the very same things.
"""

from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

from torch import jit

from rgat_bench.importing.calling import Caller
from rgat_bench.importing.locality.functions import FunctionWatch
from rgat_bench.importing.locality.operators import OperatorWatch
from rgat_bench.importing.locality.sizes import (
    READS_A_SIZE,
    len_through_size,
    sizes_from_libraries,
)
from rgat_bench.importing.locality.watch import Watch
from rgat_bench.importing.probes import Probe

_History = list[tuple[str, str]]


class Locality(NamedTuple):
    obstacle: str | None = None
    """Names the layer that is not known to be local, and says what it does."""
    hops: int = 0
    """A node's output reads the features of nodes this many edges away."""
    depth: int = 0
    """A subgraph needs this many hops. That is more than `hops` if a layer counts degrees."""


def find_locality(caller: Caller, probes: Iterable[Probe]) -> Locality:
    """Needs two probes to agree. It may try more, since a count may by chance equal a width."""
    for name, layer in caller.module.named_modules():
        if isinstance(layer, jit.ScriptModule):
            return Locality(f"{name or 'it'} is TorchScript, which cannot be watched")
    obstacles, histories = [], list[_History]()
    for probe in probes:
        fresh = caller.converted()  # a module may keep something of the first graph that it sees
        typed = caller.typed(probe.with_last_node_isolated().copied())
        # A sparse matrix cannot be watched, and PyG's layers take an edge index in its place.
        found, history = _watched(fresh, typed._replace(matrices=typed.edge_index))
        if found.obstacle:
            obstacles.append(found.obstacle)
        elif history in histories:
            return found
        else:
            histories.append(history)
    if len(histories) < 2:
        return Locality(max(obstacles, key=obstacles.count))
    steps = zip_longest(*histories[:2])
    layer, _ = next(first or second for first, second in steps if first != second)
    return Locality(f"{layer} {READS_A_SIZE}")


def _watched(caller: Caller, probe: Probe) -> tuple[Locality, _History]:
    module, watch = caller.module, Watch(probe, type(caller.module).__name__)
    try:
        with (
            watch.watching(module),
            len_through_size(module),
            sizes_from_libraries(module, watch.size, lambda: watch.stop(READS_A_SIZE)),
            OperatorWatch(watch),
            FunctionWatch(watch),
        ):
            returned = caller.returned(probe)
        output = caller.logits_in(returned, probe.x)
    except Exception as error:
        watch.stop(f"fails on a part of the graph, with {type(error).__name__}")
        return Locality(watch.obstacle), []
    if obstacle := watch.obstacle or watch.origins.fault(output):
        return Locality(str(obstacle)), []
    rows, seeds = watch.rows(output), watch.origins.every_node[caller.seed_type]
    if not (rows and rows.axis == 0 and rows.origin.has_rows_of(seeds)):
        return Locality(f"{watch.place} does not compute each node's output from its own rows"), []
    return Locality(None, max(0, rows.origin.hops), rows.origin.depth), watch.history
