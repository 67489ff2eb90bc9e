"""Finds how a module is called and with which types of number, or says why it cannot be."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import HeteroConv, Linear, MessagePassing

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import differs_from_fp32
from rgat_bench.graph.topology import ONLY_TYPE, Attribute, Schema
from rgat_bench.host.devices import CPU
from rgat_bench.importing.ambiguity import require_no_ambiguity
from rgat_bench.importing.arguments import Form
from rgat_bench.importing.calling import Call, Caller, CallStack, Run
from rgat_bench.importing.graph_reads import with_only_what_it_reads
from rgat_bench.importing.loading import is_in_half_precision, lazy_parameters, widened
from rgat_bench.importing.outputs import with_output_place
from rgat_bench.importing.parts import Part, widest_row
from rgat_bench.importing.probes import FITTING_NODES, agree
from rgat_bench.importing.relational import settle_aggregations
from rgat_bench.importing.running import TooLargeError, WholeGraph
from rgat_bench.importing.signatures import ModelInputs, Signature, Source, signatures_for
from rgat_bench.importing.taps import tap

_LARGER_NODES = 200
_WITHOUT_TABLES = nn.Linear, Linear, MessagePassing, nn.RNNBase, torch.jit.ScriptModule


class Fit(NamedTuple):
    caller: Caller
    outputs: int
    needs_whole_graph: str | None = None
    """Names the layer that fails on any other graph, as one that keeps a number of nodes does."""


class _Failure(NamedTuple):
    caller: Caller
    error: Exception
    stack: CallStack


class Wishes(NamedTuple):
    """Holds what the user has said about calling the module."""

    layer: str | None = None
    inputs: ModelInputs | None = None
    output_place: int | None = None


def fit_module(module: nn.Module, dataset: Dataset, wishes: Wishes) -> Fit:
    if wishes.layer is not None:
        tap(module, wishes.layer, dataset.seed_type)
    _require_relations(module, dataset.schema)
    callers, reason = list(_callers(module, dataset, wishes)), None

    def on_probe(caller: Caller, stack: CallStack) -> Tensor:
        with stack.watching(caller.module):
            return caller.on(caller.probe(dataset, FITTING_NODES))

    def on_whole_graph(caller: Caller, stack: CallStack) -> Tensor:
        return WholeGraph(dataset, str(reason), caller.attributes).output(caller, stack)

    found: Caller | _Failure
    if dataset.wide_features:
        reason = f"features of {min(dataset.wide_features)} are sparse, and too wide to make dense"
    elif isinstance(
        found := _first_that_runs([*_with_own_tables(callers, dataset), *callers], on_probe),
        _Failure,
    ):
        if refusal := _plain_misfit(found, dataset):
            raise refusal
        reason = f"{found.stack.culprit() or 'forward'} runs only on the whole graph"
    run: Run = on_whole_graph if reason else on_probe
    if reason and isinstance(found := _first_that_runs(callers, run), _Failure):
        raise _plain_misfit(found, dataset) or _failure(found, dataset)
    assert isinstance(found, Caller)
    if found.signature.graph_keys:
        _one_answer(found.converted(), run)  # what it reads is found by comparing its outputs
    caller = with_output_place(found, dataset, run)
    caller = _without_unread_tables(with_only_what_it_reads(caller, dataset, run), run)
    if not reason:
        caller = _precise_enough(caller, dataset)
        if caller.sparse_layouts:
            reason = "forward takes sparse features, whose rows cannot be followed"
        if reason := reason or _dependence_on_size(caller, dataset):
            run = on_whole_graph
    outputs = _one_answer(caller.converted(), run).shape[1]
    require_no_ambiguity(caller.converted(), dataset, wishes.inputs or {}, can_probe=not reason)
    return Fit(caller, outputs, reason)


def _dependence_on_size(caller: Caller, dataset: Dataset) -> str | None:
    """Scores for every item, as in `z_user @ z_item.T`, have as many columns as there are items."""
    with suppress(Exception):  # such a failure shows again when locality is judged
        probes = (caller.probe(dataset, nodes) for nodes in (FITTING_NODES, _LARGER_NODES))
        if len({caller.converted().on(probe).shape[1] for probe in probes}) > 1:
            return "forward gives a number of outputs that depends on the graph"
    return settle_aggregations(caller, dataset)


def _callers(module: nn.Module, dataset: Dataset, wishes: Wishes) -> Iterator[Caller]:
    """Tries the features in their own types first, as PyG would give them, and then in fp32."""
    examples = {name: dataset.example_rows(name) for name in dataset.schema.widths}
    half = module if is_in_half_precision(module) else None
    module, form = widened(half) if half else module, Form.of(dataset)
    for signature in signatures_for(module, dataset, wishes.inputs or {}):
        attributes = {
            k: v for k, v in dataset.attributes.items() if k.name in signature.attribute_names
        }
        as_given = Caller(
            module,
            dataset.seed_type,
            signature,
            form,
            examples,
            dataset.flat_types,
            attributes,
            layer=wishes.layer,
            output_place=wishes.output_place,
            wide_features=dataset.wide_features,
        )
        yield as_given
        if any(values.dtype in (np.float16, np.float64) for values in attributes.values()):
            yield as_given.converted(CPU, torch.float32)
        tensors = [*examples.values(), *module.parameters(), *module.buffers()]
        if any(differs_from_fp32(rows.dtype) for rows in examples.values()) or any(
            tensor.dtype == torch.float64 for tensor in tensors
        ):
            yield as_given.all_in(torch.float32)
        if half:  # it may cast its own input
            yield as_given._replace(module=half)
        if dataset.sparse_layouts:
            yield as_given._replace(sparse_layouts=dataset.sparse_layouts)


def _with_own_tables(callers: list[Caller], dataset: Dataset) -> Iterator[Caller]:
    """Treats a tensor with a row for each node as an attribute, so that it follows its nodes."""
    for caller in callers:
        tables, layers = {}, dict(caller.module.named_modules())
        for name, tensor in [*caller.module.named_parameters(), *caller.module.named_buffers()]:
            layer = layers[name.rpartition(".")[0]]
            if (
                is_lazy(tensor)
                or tensor.ndim != 2
                or tensor.layout != torch.strided
                or isinstance(layer, _WITHOUT_TABLES)
            ):
                continue
            if types := [t for t, count in dataset.node_counts.items() if count == len(tensor)]:
                owner = max(types, key=name.__contains__)
                tables[Attribute(owner, name)] = tensor.detach().numpy()
        if tables:
            yield caller._replace(
                attributes=caller.attributes | tables, own_tables=frozenset(tables)
            )


def _without_unread_tables(caller: Caller, run: Run) -> Caller:
    """A table that the output does not need must not be asked of each new node."""
    if not caller.own_tables:
        return caller
    expected = run(caller.converted(), CallStack())
    for table in sorted(caller.own_tables):
        kept = {key: values for key, values in caller.attributes.items() if key != table}
        without = caller._replace(attributes=kept, own_tables=caller.own_tables - {table})
        with suppress(Exception):
            if torch.equal(run(without.converted(), CallStack()), expected):
                caller = without
    return caller


def _first_that_runs(callers: list[Caller], run: Run) -> Caller | _Failure:
    """Runs copies, since a module may keep something of the first graph that it sees."""
    failures = []
    for caller in callers:
        trial, stack = caller.converted(), CallStack()
        try:
            run(trial, stack)
        except TooLargeError:
            raise
        except Exception as error:
            failures.append(_Failure(caller, error, stack))
        else:
            has_filled = lazy_parameters(trial.module) != lazy_parameters(caller.module)
            return trial if has_filled else caller
    # Of equals this takes the likeliest signature's last, which had the right type of number.
    order = [caller.signature for caller in callers].index
    return max(
        reversed(failures), key=lambda each: (_progress(each), -order(each.caller.signature))
    )


def _progress(failure: _Failure) -> tuple[bool, bool, int]:
    """Dicts in place of tensors, or the reverse, fail by their type."""
    is_wrong_form = isinstance(failure.error, TypeError | AttributeError)
    return isinstance(failure.error, InputError), not is_wrong_form, len(failure.stack.calls)


def _precise_enough(caller: Caller, dataset: Dataset) -> Caller:
    """Uses float64 where the module takes no wider type itself, and rounding would change it."""
    given = map(dataset.example_rows, caller.examples)
    if caller.exact_types or not any(differs_from_fp32(rows.dtype) for rows in given):
        return caller
    part = Part.of(dataset, caller.graph_in(dataset), 2, widest_row(caller, dataset)).probe
    wide = caller.all_in(torch.float64)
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


def _one_answer(caller: Caller, run: Run) -> Tensor:
    draws = _RandomDraws()
    first, second = run(caller, draws), run(caller, CallStack())
    if not agree(second, first, 0 if draws.first else 1e-4):
        raise InputError(
            f"the model's {draws.first or 'forward'} gives another output each time, although it "
            "is in eval mode. If that is F.dropout, to_hetero has frozen `self.training` into it; "
            "use nn.Dropout instead"
        )
    return first


def _plain_misfit(failure: _Failure, dataset: Dataset) -> InputError | None:
    """Explains a failure that the size of the graph cannot have caused."""
    _, error, stack = failure
    if isinstance(error, InputError) and failure.caller.layer:
        return error
    graph, cause, calls = _describe(dataset.schema, dataset.featureless), _cause(error), stack.calls
    if isinstance(error, KeyError):
        return InputError(f"the model needs the type {cause}; {graph}")
    has_types = len(dataset.schema.widths) > 1
    if not has_types and failure.caller.form.featureless:
        return None  # it may take None on the whole graph, as `RGCNConv` does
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
    caller, error, stack = failure
    if isinstance(error, InputError):
        return error
    if not stack.calls:
        return InputError(f"the model cannot be called: {_cause(error)}")
    return InputError(
        f"the model fails in {stack.calls[-1]}, with {type(error).__name__}: {_cause(error)}. Its "
        f"forward was given {_given(caller.signature)}, and "
        + _describe(dataset.schema, dataset.featureless)
    )


def _given(signature: Signature) -> str:
    names = (
        str(each.value if isinstance(each, Source) else each)
        for each in signature.arguments.values()
    )
    return f"({', '.join(names)})"


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _describe(schema: Schema, featureless: frozenset[str]) -> str:
    if list(schema.widths) == [ONLY_TYPE]:
        width = "no" if featureless else f"{schema.widths[ONLY_TYPE]:,}"
        remedy = ", so x is None; PyG's transform Constant gives it one" if featureless else ""
        return f"the graph has one node type, with {width} features{remedy}"
    types = (
        f"{name} ({'no' if name in featureless else f'{width:,}'} features)"
        for name, width in schema.widths.items()
    )
    relations = ", ".join(str(tuple(relation)) for relation in schema.relations)
    return f"the graph has the types {', '.join(types)} and the relations {relations}"
