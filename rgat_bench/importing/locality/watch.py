"""Holds what is known during one watched forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch_geometric.nn import FastRGCNConv, HGTConv, RGCNConv, SplineConv

from rgat_bench.importing.calling import Call, CallStack, tensors_in
from rgat_bench.importing.locality.origins import NotLocalError, Origin, Origins, RowAxis
from rgat_bench.importing.locality.sizes import READS_A_SIZE, Size
from rgat_bench.importing.probes import Probe


class Watch(CallStack):
    """An obstacle is noted and not raised, since the module might catch it."""

    def __init__(self, probe: Probe, module_name: str) -> None:
        super().__init__()
        self.origins = Origins({name: len(rows) for name, rows in probe.x.items()})
        self.obstacle: str | None = None
        self.history: list[tuple[str, str]] = []
        """Lists the layer of each operator on rows, and the operator with its constants."""
        self.counts = {
            *map(len, probe.x.values()),
            *(e.shape[1] for e in probe.edge_index.values()),
        }
        self._module_name = module_name
        self._is_paused = False
        for node_type, rows in probe.x.items():
            self.note([rows], self.origins.every_node[node_type]._replace(hops=0))
        for (source, _, target), edges in probe.edge_index.items():
            self.note([edges], Origin(target, edges[1].numpy().copy(), depth=1, source_type=source))
        for (owner, _), rows in probe.attributes.items():
            if isinstance(owner, str):
                self.note([rows], self.origins.every_node[owner]._replace(hops=0))
            else:
                self.note(
                    [rows], Origin(owner.target, probe.edge_index[owner][1].numpy().copy(), 0, 1)
                )

    @property
    def is_passive(self) -> bool:
        return self._is_paused or bool(self.obstacle)

    @property
    def place(self) -> str:
        return str(self.culprit() or f"{self._module_name}.forward")

    def stop(self, cause: object) -> None:
        self.obstacle = self.obstacle or f"{self.place} {cause}"

    def followed(self, size: int, is_positive: bool = False) -> Size:
        """A module is never given a subgraph that has no nodes or no edges of some type."""
        return Size(size, lambda: self.stop(READS_A_SIZE), is_positive or size in self.counts)

    def size(self, value: object) -> Size | None:
        """Follows an integer that counts the probe's nodes or edges."""
        is_count = type(value) is int and value in self.counts and not self.is_passive
        return self.followed(value) if is_count else None  # type: ignore[arg-type]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Runs our own code unwatched, and takes a `NotLocalError` as the obstacle."""
        was_paused = self._is_paused
        self._is_paused = True
        try:
            yield
        except NotLocalError as error:
            self.stop(error)
        finally:
            self._is_paused = was_paused

    def rows(self, tensor: Tensor) -> RowAxis | None:
        """Is None for a constant, and for values that are not local."""
        with self.paused():
            return None if self.origins.fault(tensor) else self.origins.rows(tensor)
        return None

    def note(self, tensors: list[Tensor], origin: Origin) -> None:
        for tensor in tensors:
            try:
                self.origins.note(tensor, origin)
            except NotLocalError as error:
                self.origins.mark_non_local(tensor, NotLocalError(f"{self.place} {error}"))

    def mark_unseen_writes(self, values: object) -> None:
        """An extension shows only that it allocates a tensor, and fills that through a pointer."""
        with self.paused():
            for tensor in filter(self.origins.has_changed, tensors_in(values)):
                cause = f"{self.place} has rows from compiled code that cannot be watched"
                self.origins.mark_non_local(tensor, NotLocalError(cause))

    def entered(self, call: Call) -> None:
        self.mark_unseen_writes((call.arguments, call.named))
        self._is_paused |= _reads_one_hop(call.layer)

    def returned(self, call: Call, output: Any) -> None:
        self.mark_unseen_writes(output)
        if not _reads_one_hop(call.layer):
            return
        with self.paused():
            inputs = [
                self._given_to_a_layer(each) for each in tensors_in((call.arguments, call.named))
            ]
            edges = [origin for origin in inputs if not self.origins.is_every_node(origin)]
            first, *others = (origin for origin in inputs if self.origins.is_every_node(origin))
            reach = first.joined(*others).one_hop_on().joined(*edges)
            for node_type, rows in (
                output if isinstance(output, dict) else {edges[0].node_type: output}
            ).items():
                self.origins.note(rows, self.origins.every_node[node_type].joined(reach))
        self._is_paused = False

    def _given_to_a_layer(self, tensor: Tensor) -> Origin:
        rows = self.origins.rows(tensor)
        if rows and rows.id_type and tensor.ndim == 2:
            targets = self.origins.rows(tensor[1])
            rows = rows if targets and targets.are_own_ids else None
        elif rows and self.origins.is_every_node(rows.origin) and not tensor.is_floating_point():
            rows = None
        if not rows:
            raise NotLocalError("is not given the graph's own rows and edges")
        return rows.origin


def _reads_one_hop(layer: Any) -> bool:
    """These layers join all types' rows, or call extensions, in ways that no rule can follow."""
    is_plain = getattr(layer, "flow", None) == "source_to_target" and layer.aggr in (
        "add",
        "sum",
        "mean",
        "max",
    )
    return type(layer) in (HGTConv, RGCNConv, FastRGCNConv, SplineConv) and is_plain
