"""Finds which values a module reads of a `Data` or `HeteroData` that it is given."""

from collections import UserDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from rgat_bench.errors import InputError
from rgat_bench.graph.source import GraphSource
from rgat_bench.importing.calling import Call, Caller, CallStack, ModuleError, Run
from rgat_bench.importing.confirming import is_own_answer
from rgat_bench.importing.probes import agree


def with_only_what_it_reads(caller: Caller, dataset: GraphSource, run: Run) -> Caller:
    """Refuses a module that would notice a value which it cannot be given."""
    if not caller.signature.graph_keys:
        return caller
    read: set[str] = set()
    expected = run(caller.converted(), _Changing(partial(_note_reads, read=read)))
    for name in sorted(dataset.form.other_names):
        if not _gives(expected, caller, _Changing(partial(_add_placeholder, name=name)), run):
            if is_own_answer(caller, dataset):  # `to_homogeneous` joins values that no layer reads
                break
            raise InputError(
                f"the model reads the graph's {name}, which is not a row for each node or edge; "
                "keep that value in the module instead"
            )
    signature = caller.signature._replace(graph_keys=caller.signature.graph_keys & read)
    kept = {
        key: values
        for key, values in caller.attributes.items()
        if key.name in signature.attribute_names or key in caller.own_tables
    }
    reduced = caller._replace(signature=signature, attributes=kept)
    # It may have asked only whether the graph has an attribute.
    return reduced if _gives(expected, reduced, CallStack(), run) else caller


def _gives(expected: Tensor, caller: Caller, stack: CallStack, run: Run) -> bool:
    with suppress(ModuleError):
        return agree(run(caller.converted(), stack), expected)
    return False


class _Changing(CallStack):
    """Changes each store of the graph as the module is entered."""

    def __init__(self, change: Callable[[BaseStorage], None]) -> None:
        super().__init__()
        self._change = change

    def entered(self, call: Call) -> None:
        for given in (*call.arguments, *call.named.values()) if len(self.calls) == 1 else ():
            for store in given.stores if isinstance(given, Data | HeteroData) else ():
                self._change(store)


def _note_reads(store: BaseStorage, read: set[str]) -> None:
    class Noting(UserDict):
        def __getitem__(self, key: str) -> object:
            read.add(key)
            return super().__getitem__(key)

    vars(store)["_mapping"] = Noting(store._mapping)


def _add_placeholder(store: BaseStorage, name: str) -> None:
    store[name] = object()
