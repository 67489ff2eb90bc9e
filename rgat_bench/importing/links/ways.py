"""Lists the ways in which a module might be given pairs, as authors write them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, jit, nn
from torch_geometric.data import Data, HeteroData

from rgat_bench.errors import InputError
from rgat_bench.graph.links import PAIRS
from rgat_bench.graph.topology import Relation
from rgat_bench.importing.mentions import mentions
from rgat_bench.importing.signatures import ModelInputs

_DECODER_FORMS = "table", "rows", "two tables", "two ends"


@dataclass(frozen=True)
class Call:
    """Has all of one call of a module but its pairs."""

    module: nn.Module
    entry: Callable[..., Any]
    """Is the module's `forward`, or the method that the user has named."""
    arguments: tuple
    named: dict[str, Any]
    relation: Relation


class Way(ABC):
    takes_pairs = True
    """Says whether the module itself shows that its task is links."""

    def signature(self, module: nn.Module) -> inspect.Signature:
        """Has the arguments that are filled from the graph."""
        return inspect.signature(module.forward)

    @abstractmethod
    def scores(self, call: Call, pairs: Tensor) -> object: ...


@dataclass(frozen=True)
class AsArgument(Way):
    name: str
    place: int | None
    is_required: bool

    def signature(self, module: nn.Module) -> inspect.Signature:
        whole = super().signature(module)
        others = [each for each in whole.parameters.values() if each.name != self.name]
        return whole.replace(parameters=others)

    def scores(self, call: Call, pairs: Tensor) -> object:
        given = {tuple(call.relation): pairs} if self.name.endswith("_dict") else pairs
        first = call.arguments
        if self.place is None or self.place > len(first):
            return call.entry(*first, **call.named, **{self.name: given})
        return call.entry(*first[: self.place], given, *first[self.place :], **call.named)


@dataclass(frozen=True)
class InTheGraph(Way):
    def scores(self, call: Call, pairs: Tensor) -> object:
        for given in (*call.arguments, *call.named.values()):
            if isinstance(given, Data | HeteroData):
                store = given if isinstance(given, Data) else given[tuple(call.relation)]
                store[PAIRS] = pairs
        return call.entry(*call.arguments, **call.named)


@dataclass(frozen=True)
class ThenDecoded(Way):
    has_encode: bool
    decoder: str
    """Names a method or a submodule."""
    form: str
    takes_pairs = False

    def signature(self, module: Any) -> inspect.Signature:
        if not self.has_encode:
            return super().signature(module)
        own = inspect.signature(module.encode)
        passes_all_on = all(
            p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in own.parameters.values()
        )
        if passes_all_on and isinstance(getattr(module, "encoder", None), nn.Module):  # as GAE does
            return inspect.signature(module.encoder.forward)
        return own

    def scores(self, call: Call, pairs: Tensor) -> object:
        module: Any = call.module
        rows = (module.encode if self.has_encode else call.entry)(*call.arguments, **call.named)
        try:
            return self._decoded(_part_named(module, self.decoder), rows, pairs, call.relation)
        except TypeError as error:
            raise InputError(
                f"the model's {self.decoder} cannot score pairs from the encoder's rows: {error}"
            ) from error

    def _decoded(
        self, decode: Callable[..., Any], rows: Any, pairs: Tensor, relation: Relation
    ) -> object:
        if self.form == "table":
            return decode(rows, pairs)
        if self.form == "two ends":
            return decode(rows, pairs[0], pairs[1])
        if isinstance(rows, Mapping):
            rows = rows[relation.source], rows[relation.target]
        sources, targets = (rows, rows) if isinstance(rows, Tensor) else rows
        if self.form == "rows":
            return decode(sources[pairs[0]], targets[pairs[1]])
        return decode(sources, targets, pairs)


def ways_to_give_pairs(
    module: nn.Module, inputs: ModelInputs, method: str | None, decoder: str | None
) -> list[Way]:
    """The likeliest comes first. `decoder` names a submodule, if the user has."""
    if isinstance(module, jit.ScriptModule):
        return []
    has_encode = method in (None, "encode") and callable(getattr(module, "encode", None))
    if decoder:
        _part_named(module, decoder)
        return [ThenDecoded(has_encode, decoder, form) for form in _DECODER_FORMS]
    if argument := _argument_for_pairs(module, inputs):
        return [argument]
    ways: list[Way] = [InTheGraph()] if mentions(module, PAIRS) else []
    if has_encode and callable(getattr(module, "decode", None)):
        ways += [ThenDecoded(True, "decode", form) for form in _DECODER_FORMS]
    return ways


def _part_named(module: nn.Module, name: str) -> Callable[..., Any]:
    part: Any = module
    for step in name.split("."):
        part = getattr(part, step, None)
    if not callable(part):
        known = ", ".join(name for name, _ in module.named_children()) or "none"
        raise InputError(
            f"--decoder must be dot, cosine or a submodule, and the model has no {name!r}; it has "
            f"{known}"
        )
    return part


def _argument_for_pairs(module: nn.Module, inputs: ModelInputs) -> AsArgument | None:
    parameters = inspect.signature(module.forward).parameters.values()
    for place, each in enumerate(parameters):
        if inputs.get(each.name, each.name.removesuffix("_dict")) == PAIRS:
            is_positional = each.kind != each.KEYWORD_ONLY
            return AsArgument(
                each.name, place if is_positional else None, each.default is each.empty
            )
    return None
