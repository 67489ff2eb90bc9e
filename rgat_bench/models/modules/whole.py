"""Runs a module on the whole graph, with the edges in the user's order, if memory allows."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch_geometric.nn import MessagePassing

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import RowReader
from rgat_bench.graph.topology import Relation
from rgat_bench.machine import require_memory
from rgat_bench.models.modules.calling import Call, Caller, CallStack, tensors_in
from rgat_bench.models.modules.probes import agree

APPROXIMATE = "--fanouts gives an approximate answer, from sampled subgraphs"
_EDGE_BYTES = 16
_HEADROOM = 1.25  # for what an operator allocates beside its result


class TooLargeError(InputError):
    pass


class WholeGraph:
    def __init__(self, dataset: Dataset, reason: str) -> None:
        """`reason` names the layer that needs the whole graph, and says why."""
        self.node_counts, self._reason = dataset.node_counts, reason
        self._readers = {name: dataset.given_rows(name) for name in self.node_counts}
        rows = sum(n * self._readers[t](np.arange(1)).nbytes for t, n in self.node_counts.items())
        edges = sum(len(sources) for _, sources in dataset.graph.adjacency.values())
        self._require_memory(rows + 2 * _EDGE_BYTES * edges, "the graph")  # each pass copies edges
        given = dataset.given_edges()
        self._has_lost_order = given is None
        arrays = given or {r: each.edge_index() for r, each in dataset.graph.adjacency.items()}
        self._edges = {relation: torch.from_numpy(array) for relation, array in arrays.items()}

    def edge_index(self, device: torch.device | str) -> dict[Relation, Tensor]:
        """Returns copies, since a module may change its arguments in place."""
        return {relation: edges.to(device, copy=True) for relation, edges in self._edges.items()}

    def rows(self, readers: Mapping[str, RowReader]) -> dict[str, Tensor]:
        return {name: read(np.arange(self.node_counts[name])) for name, read in readers.items()}

    def output(
        self,
        caller: Caller,
        stack: CallStack | None = None,
        features: Mapping[str, RowReader] | None = None,
        edges: dict[Relation, Tensor] | None = None,
    ) -> Tensor:
        """Makes one pass, by default on the graph as given. What would not fit is refused."""
        calls, x = stack or CallStack(), self.rows(features or self._readers)
        edges = edges or self.edge_index("cpu")

        def check(needed: int) -> None:
            self._require_memory(int(_HEADROOM * needed), f"one step of {calls.culprit()}")

        with calls.watching(caller.module), _Allocations(check):
            return caller(x, edges)

    def require_order_not_to_matter(self, caller: Caller) -> None:
        """Where a store has only its own order of edges, any other must give the same output."""
        if not self._has_lost_order:
            return
        stored, other, rng = _Totals(), _Totals(), np.random.default_rng(0)
        expected = self.output(caller, stored)
        shuffled = {r: e[:, rng.permutation(e.shape[1])] for r, e in self._edges.items()}
        try:
            if agree(self.output(caller, other, edges=shuffled), expected):
                return
        except TooLargeError:
            raise
        except Exception:  # an LSTM demands sorted targets
            pass
        pairs = zip(stored.totals, other.totals, strict=False)
        differing = (call for (call, a), (_, b) in pairs if not np.isclose(a, b, rtol=1e-6))
        layer = next(differing, other.culprit()) or "forward"
        raise InputError(
            f"the model's {layer} depends on the order of the edges, which a shared store does "
            f"not keep; give the graph itself, or else {APPROXIMATE}"
        )

    def _require_memory(self, needed: int, what: str) -> None:
        try:
            require_memory(needed, what)
        except InputError as error:
            raise TooLargeError(
                f"the model must run on the whole graph, because {self._reason}, and {error}; "
                f"{APPROXIMATE}"
            ) from None


class _Totals(CallStack):
    """Notes one number for the output of each convolution, to find the first that differs."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: list[tuple[str, float]] = []

    def returned(self, call: Call, output: object) -> None:
        if isinstance(call.layer, MessagePassing):
            total = sum(float(tensor.double().square().sum()) for tensor in tensors_in(output))
            self.totals.append((str(call), total))


class _Allocations(TorchDispatchMode):
    """Tells `check` the bytes of each operator's result beforehand, by running it on shapes."""

    def __init__(self, check: Callable[[int], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not (operator.is_view or operator._schema.is_mutable):
            self._check(_result_bytes(operator, args, kwargs))
        return operator(*args, **kwargs)


def _result_bytes(operator: Any, arguments: tuple, named: dict) -> int:
    with suppress(Exception):  # some results' sizes depend on the values
        shapes, options = tree_map_only(Tensor, lambda each: each.to("meta"), (arguments, named))
        if any(each.name == "device" for each in operator._schema.arguments):
            options |= {"device": torch.device("meta")}
        return sum(each.nbytes for each in tensors_in(operator(*shapes, **options)))
    return 0
