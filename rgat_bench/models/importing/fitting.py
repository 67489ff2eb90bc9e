"""Finds how a module is called and with which types of number, or says why it cannot be."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn import HeteroConv

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset, dropped_attribute
from rgat_bench.graph.features import differs_from_fp32
from rgat_bench.graph.topology import ONLY_TYPE, Schema
from rgat_bench.models.importing.calling import Call, Caller, CallStack
from rgat_bench.models.importing.loading import lazy_parameters
from rgat_bench.models.importing.probes import Probe, agree
from rgat_bench.models.importing.running import TooLargeError, WholeGraph
from rgat_bench.models.importing.taps import tap

_PROBE_NODES = 19
_Run = Callable[[Caller, CallStack], Tensor]


class Fit(NamedTuple):
    caller: Caller
    outputs: int
    needs_whole_graph: str | None = None
    """Names the layer that fails on any other graph, as an embedding for each node does."""


class _Failure(NamedTuple):
    caller: Caller
    error: Exception
    stack: CallStack


def fit_module(module: nn.Module, dataset: Dataset, layer: str | None = None) -> Fit:
    if layer is not None:
        tap(module, layer, dataset.seed_type)
    _require_relations(module, dataset.schema)
    probe = Probe.with_rows_of(dataset, _PROBE_NODES)
    callers, reason = [c._replace(layer=layer) for c in _callers(module, dataset, probe)], None

    def on_probe(caller: Caller, stack: CallStack) -> Tensor:
        with stack.watching(caller.module):
            return caller.on(probe)

    run: _Run = on_probe
    if isinstance(found := _first_that_runs(callers, run), _Failure):
        if refusal := _plain_misfit(found, dataset):
            raise refusal
        reason = f"{found.stack.culprit() or 'forward'} runs only on the whole graph"
        run = WholeGraph(dataset, reason).output
        if isinstance(found := _first_that_runs(callers, run), _Failure):
            raise _plain_misfit(found, dataset) or _failure(found, dataset)
    caller, output = found
    if not reason:
        caller = _precise_enough(caller, dataset)
    _require_one_answer(caller.converted(), run)
    _require_no_edge_data(caller.converted(), dataset, probe, can_try=not reason)
    return Fit(caller, output.shape[1], reason)


def _callers(module: nn.Module, dataset: Dataset, probe: Probe) -> Iterator[Caller]:
    """Tries the features in their own types first, as PyG would give them, and then in fp32."""
    schema, forms = dataset.schema, [True]
    if len(schema.widths) == len(schema.relations) == 1:
        forms = [False, True] if schema.seed_type == ONLY_TYPE else [True, False]
    examples = {name: rows[:1] for name, rows in probe.x.items()}
    for takes_dicts in forms:
        as_given = Caller(module, schema.seed_type, takes_dicts, dataset.featureless, examples)
        yield as_given
        tensors = [*examples.values(), *module.parameters(), *module.buffers()]
        if any(differs_from_fp32(rows.dtype) for rows in examples.values()) or any(
            tensor.dtype == torch.float64 for tensor in tensors
        ):
            yield as_given.all_in(torch.float32)


def _first_that_runs(callers: list[Caller], run: _Run) -> tuple[Caller, Tensor] | _Failure:
    """Runs copies, since a module may keep something of the first graph that it sees."""
    failures = []
    for caller in callers:
        trial, stack = caller.converted(), CallStack()
        try:
            output = run(trial, stack)
        except TooLargeError:
            raise
        except Exception as error:
            failures.append(_Failure(caller, error, stack))
        else:
            has_filled = lazy_parameters(trial.module) != lazy_parameters(caller.module)
            return trial if has_filled else caller, output
    # Of equals this takes the last, whose error is not about a type of number.
    return max(reversed(failures), key=_progress)


def _progress(failure: _Failure) -> tuple[bool, bool, int]:
    """Dicts in place of tensors, or the reverse, fail by their type."""
    is_wrong_form = isinstance(failure.error, TypeError | AttributeError)
    return isinstance(failure.error, InputError), not is_wrong_form, len(failure.stack.calls)


def _precise_enough(caller: Caller, dataset: Dataset) -> Caller:
    """Uses float64 where the module takes no wider type itself, and rounding would change it."""
    given = (dataset.given_rows(name)(torch.arange(1).numpy()) for name in caller.examples)
    if caller.exact_types or not any(differs_from_fp32(rows.dtype) for rows in given):
        return caller
    part, wide = Probe.part_of(dataset, 2), caller.all_in(torch.float64)
    with suppress(Exception):
        return caller if agree(caller.converted().on(part), wide.converted().on(part)) else wide
    return caller


def _require_relations(module: nn.Module, schema: Schema) -> None:
    """`HeteroConv` would skip a missing relation without a word."""
    for name, layer in module.named_modules():
        relations = layer.convs.keys() if isinstance(layer, HeteroConv) else ()
        if missing := [relation for relation in relations if relation not in schema.relations]:
            raise InputError(
                f"the model's {name or 'HeteroConv'} needs the relation {missing[0]}; "
                + _describe(schema, frozenset())
            )


class _RandomDraws(CallStack):
    """Finds the first layer that draws from torch's generator."""

    def __init__(self) -> None:
        super().__init__()
        self.first: str | None = None
        self._state = torch.get_rng_state()

    def entered(self, call: Call) -> None:
        self._look(self.calls[-2:][0])

    def returned(self, call: Call, output: object) -> None:
        self._look(call)

    def _look(self, call: Call) -> None:
        if not (self.first or torch.equal(self._state, torch.get_rng_state())):
            self.first = str(call)


def _require_one_answer(caller: Caller, run: _Run) -> None:
    draws = _RandomDraws()
    first, second = run(caller, draws), run(caller, CallStack())
    if not agree(second, first, 0 if draws.first else 1e-4):
        raise InputError(
            f"the model's {draws.first or 'forward'} gives another output each time, although it "
            "is in eval mode. If that is F.dropout, to_hetero has frozen `self.training` into it; "
            "use nn.Dropout instead"
        )


def _require_no_edge_data(caller: Caller, dataset: Dataset, probe: Probe, can_try: bool) -> None:
    """Refuses an attribute of the edges if the module has an argument that it could fill."""
    if not dataset.edge_attributes:
        return
    parameters = list(inspect.signature(caller.module.forward).parameters.values())[2:]
    parameters = [p for p in parameters if not isinstance(p.default, int | float | str)]
    named = [each.name for each in parameters if each.kind != each.VAR_POSITIONAL]
    for attribute, width in dataset.edge_attributes.items():
        names = [*named, attribute, "edge_weight", "edge_attr"] if parameters else []
        if any(not can_try or _changes_output(caller, probe, name, width) for name in names):
            raise dropped_attribute("the graph", f"the edge attribute {attribute}")


def _changes_output(caller: Caller, probe: Probe, argument: str, width: int) -> bool:
    expected = caller.on(probe)
    values = {r: 3 * torch.rand(e.shape[1], width) for r, e in probe.edge_index.items()}
    forms = Tensor.float, lambda v: v.squeeze(1).float(), lambda v: v.squeeze(1).long() % 2
    for form in (*forms, Tensor.double, lambda v: v.squeeze(1).double()):
        by_relation = {tuple(relation): form(each) for relation, each in values.items()}
        value = by_relation if caller.takes_dicts else next(iter(by_relation.values()))
        with suppress(Exception):  # then the argument is for something else
            if not agree(caller.on(probe, **{argument: value}), expected):
                return True
    return False


def _plain_misfit(failure: _Failure, dataset: Dataset) -> InputError | None:
    """Explains a failure that the size of the graph cannot have caused."""
    _, error, stack = failure
    if isinstance(error, InputError) and failure.caller.layer:
        return error
    graph, cause, calls = _describe(dataset.schema, dataset.featureless), _cause(error), stack.calls
    if isinstance(error, KeyError):
        return InputError(f"the model needs the type {cause}; {graph}")
    has_types = len(dataset.schema.widths) > 1 or dataset.featureless
    for call in calls[1:]:
        ends = call.arguments[0] if call.arguments and type(call.arguments[0]) is tuple else ()
        if has_types and any(a is None for a in (*ends, *call.arguments[:2])):
            return InputError(f"the model's {call} needs a type that is missing; {graph}")
    if not calls:
        return None
    layer, rows = calls[-1].layer, next(iter(calls[-1].arguments), None)
    wanted = getattr(layer, "in_features", getattr(layer, "in_channels", None))
    is_misfit = (
        isinstance(rows, Tensor) and isinstance(wanted, int) and 0 < wanted != rows.shape[-1]
    )
    if is_misfit and wanted not in dataset.node_counts.values():
        assert rows is not None
        return InputError(
            f"the model's {calls[-1]} takes {wanted:,} features, and is given "
            f"{rows.shape[-1]:,}; {graph}"
        )
    return _failure(failure, dataset) if isinstance(error, TypeError) else None


def _failure(failure: _Failure, dataset: Dataset) -> InputError:
    _, error, stack = failure
    if isinstance(error, InputError):
        return error
    if not stack.calls:
        return InputError(f"the model cannot be called: {_cause(error)}")
    return InputError(
        f"the model fails in {stack.calls[-1]}, with {type(error).__name__}: {_cause(error)}. Its "
        "forward must take (x, edge_index) or their dicts, and "
        + _describe(dataset.schema, dataset.featureless)
    )


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _describe(schema: Schema, featureless: frozenset[str]) -> str:
    if list(schema.widths) == [ONLY_TYPE]:
        width = "no" if featureless else f"{schema.widths[ONLY_TYPE]:,}"
        return f"the graph has one node type, with {width} features"
    types = (
        f"{name} ({'no' if name in featureless else f'{width:,}'} features)"
        for name, width in schema.widths.items()
    )
    relations = ", ".join(str(tuple(relation)) for relation in schema.relations)
    return f"the graph has the types {', '.join(types)} and the relations {relations}"
