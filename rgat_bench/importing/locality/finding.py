"""Watches a module on small graphs of the user's own rows, and says whether it is local.

Whatever is not known to be local counts as not local, and two graphs of different sizes must make
the module do the very same things.
"""

from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

from torch import Tensor, jit

from rgat_bench.importing.calling import Caller, ModuleError, users_code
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


def find_localities(caller: Caller, probes: Iterable[Probe]) -> dict[str, Locality]:
    """Judges every type from the same passes.

    A type needs two probes to agree. It may take more, since a count may by chance equal a width.
    """
    for name, layer in caller.module.named_modules():
        if isinstance(layer, jit.ScriptModule):
            scripted = Locality(f"{name or 'it'} is TorchScript, which cannot be watched")
            return dict.fromkeys(caller.examples, scripted)
    passes: list[_Pass] = []
    for probe in probes:
        fresh = caller.converted()  # a module may keep something of the first graph that it sees
        typed = caller.typed(probe.with_last_node_isolated().copied())
        # A sparse matrix cannot be watched, and PyG's layers take an edge index in its place.
        passes.append(_watched(fresh, typed._replace(matrices=typed.edge_index)))
        if not any(_verdict(passes, node_type).obstacle for node_type in passes[-1].by_type):
            break
    return {node_type: _verdict(passes, node_type) for node_type in caller.examples}


class _Pass(NamedTuple):
    by_type: dict[str, Locality]
    """Has each type that the module gave outputs for, or every type if it failed."""
    history: _History


def _verdict(passes: list[_Pass], node_type: str) -> Locality:
    obstacles: list[str] = []
    histories: list[_History] = []
    for by_type, history in passes:
        found = by_type.get(
            node_type, Locality("it gives no output for this type on a small graph")
        )
        if found.obstacle:
            obstacles.append(found.obstacle)
        elif history in histories:
            return found
        else:
            histories.append(history)
    if len(histories) < 2:
        return Locality(max(obstacles, key=obstacles.count, default="it was watched only once"))
    steps = zip_longest(*histories[:2])
    layer, _ = next(first or second for first, second in steps if first != second)
    return Locality(f"{layer} {READS_A_SIZE}")


def _watched(caller: Caller, probe: Probe) -> _Pass:
    module = caller.module
    watch = Watch(probe, type(module).__name__)
    try:
        with (
            users_code(),
            watch.watching(module),
            len_through_size(module),
            sizes_from_libraries(module, watch.size, lambda: watch.stop(READS_A_SIZE)),
            OperatorWatch(watch),
            FunctionWatch(watch),
        ):
            returned = caller.returned(probe)
        with users_code():
            outputs = caller.outputs_by_type(returned, probe.x)
    except ModuleError as error:
        watch.stop(f"fails on a part of the graph, with {error.kind}")
        return _Pass(dict.fromkeys(probe.x, Locality(watch.obstacle)), [])
    return _Pass(
        {name: _judged(watch, name, rows) for name, rows in outputs.items()}, watch.history
    )


def _judged(watch: Watch, node_type: str, output: Tensor) -> Locality:
    if obstacle := watch.obstacle or watch.origins.fault(output):
        return Locality(str(obstacle))
    rows = watch.rows(output)
    seeds = watch.origins.every_node[node_type]
    if not (rows and rows.axis == 0 and rows.origin.has_rows_of(seeds)):
        return Locality(f"{watch.place} does not compute each node's output from its own rows")
    return Locality(None, max(0, rows.origin.hops), rows.origin.depth)
