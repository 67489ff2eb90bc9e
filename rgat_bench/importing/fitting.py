"""Finds how a module is called and with which types of number, or says why it cannot be."""

import math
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
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import ONLY_TYPE, Attribute, Schema
from rgat_bench.host.devices import CPU
from rgat_bench.importing.ambiguity import find_ambiguities
from rgat_bench.importing.arguments import Form
from rgat_bench.importing.calling import (
    Call,
    Caller,
    CallStack,
    ModuleError,
    Run,
    tensors_in,
)
from rgat_bench.importing.graph_reads import with_only_what_it_reads
from rgat_bench.importing.loading import is_in_half_precision, lazy_parameters, widened
from rgat_bench.importing.outputs import noting_items, with_output_place
from rgat_bench.importing.parts import Part
from rgat_bench.importing.probes import FITTING_NODES, Probe, agree
from rgat_bench.importing.relational import settle_aggregations
from rgat_bench.importing.signatures import ModelInputs, Signature, Source, signatures_for
from rgat_bench.importing.taps import tap
from rgat_bench.importing.whole_graph import WholeGraph

_LARGER_NODES = 200
_WITHOUT_TABLES = nn.Linear, Linear, MessagePassing, nn.RNNBase, torch.jit.ScriptModule


class Fit(NamedTuple):
    caller: Caller
    outputs: int
    widest_row: int
    """The module takes or computes up to this many values for one node or edge."""
    needs_whole_graph: str | None
    """Names the layer that fails on any other graph, as one that keeps a number of nodes does."""
    first_pass: tuple[Probe, Tensor] | None
    """Unless the module needs the whole graph, this is a probe and a fresh copy's output on it."""
    ambiguities: dict[str, str]
    """Says why a type's output is refused, if an optional argument would change it."""

    def for_type(self, node_type: str, source: GraphSource, whole: WholeGraph | None) -> "Fit":
        """The module is called in the same way, and now with the attributes that were kept."""
        if ambiguity := self.ambiguities.get(node_type):
            raise InputError(ambiguity)
        kept = {key: source.attributes[key] for key in self.caller.attributes}
        caller = self.caller._replace(seed_type=node_type, attributes=kept)
        return _measured(caller, source, self.needs_whole_graph, self.ambiguities, whole)


class _Success(NamedTuple):
    caller: Caller
    items: dict[int, Tensor]
    """If the module returns a tuple, these items of it could be the output."""


class _Failure(NamedTuple):
    caller: Caller
    error: Exception
    stack: CallStack


class CallOptions(NamedTuple):
    """Holds what is known beforehand about calling the module."""

    layer: str | None = None
    inputs: ModelInputs | None = None
    output_place: int | None = None
    node_type: str | None = None
    """By default this is the task's."""
    whole_graph: str | None = None
    """Says why the module must run on the whole graph, if that is known already."""
    tries_whole_graph: bool = True
    """Lets a module that fails on a small graph be tried on the whole one."""


def fit_module(module: nn.Module, dataset: Dataset, options: CallOptions) -> Fit:
    if options.layer is not None:
        tap(module, options.layer, dataset.task.node_type, dataset.schema.widths)
    _require_relations(module, dataset.schema)
    callers = list(_callers(module, dataset, options))
    (caller, items), reason = _way_to_call(callers, dataset, options)
    run = _runner(dataset, reason)
    if caller.signature.graph_keys:
        _one_answer(caller.converted(), run)  # what it reads is found by comparing its outputs
    caller = with_output_place(caller, dataset.task, items)
    caller = _without_unread_tables(with_only_what_it_reads(caller, dataset, run), run)
    if not reason:
        caller = _precise_enough(caller, dataset)
        if caller.sparse_layouts:
            reason = "forward takes sparse features, whose rows cannot be followed"
        reason = reason or settle_aggregations(caller, dataset)
    fit = _measured(caller, dataset, reason, {})
    can_probe = not fit.needs_whole_graph
    fit = fit._replace(needs_whole_graph=fit.needs_whole_graph or options.whole_graph)
    ambiguities = find_ambiguities(caller, dataset, options.inputs or {}, can_probe)
    if ambiguity := ambiguities.get(caller.seed_type):
        raise InputError(ambiguity)
    return fit._replace(ambiguities=ambiguities)


def _way_to_call(
    callers: list[Caller], dataset: GraphSource, options: CallOptions
) -> tuple[_Success, str | None]:
    """Also says why the module runs only on the whole graph, if it does."""
    if wide := dataset.form.wide_features:
        reason = f"features of {min(wide)} are sparse, and too wide to make dense"
    else:
        on_probe = _runner(dataset, None)
        found = _first_that_runs([*_with_own_tables(callers, dataset), *callers], on_probe)
        if isinstance(found, _Success):
            return found, None
        if refusal := _plain_misfit(found, dataset):
            raise refusal
        if not options.tries_whole_graph:
            raise _failure(found, dataset)
        reason = f"{found.stack.culprit() or 'forward'} runs only on the whole graph"
    found = _first_that_runs(callers, _runner(dataset, reason))
    if isinstance(found, _Success):
        return found, reason
    raise _plain_misfit(found, dataset) or _failure(found, dataset)


def _runner(source: GraphSource, reason: str | None, whole: WholeGraph | None = None) -> Run:
    """Runs on a small graph, unless there is a reason to run on the whole one."""

    def on_probe(caller: Caller, stack: CallStack) -> Tensor:
        with stack.watching(caller.module):
            return caller.on(caller.probe(source, FITTING_NODES))

    def on_whole_graph(caller: Caller, stack: CallStack) -> Tensor:
        graph = whole or WholeGraph(source, str(reason), caller.attributes)
        return graph.output(caller, graph.readers_of(source), stack)

    return on_whole_graph if reason else on_probe


def _measured(
    caller: Caller,
    source: GraphSource,
    reason: str | None,
    ambiguities: dict[str, str],
    whole: WholeGraph | None = None,
) -> Fit:
    """Finds the widths of a module that can be called, and checks that it is not random."""
    if not reason:
        watched = _Watched()
        output = _one_answer(caller.converted(), _runner(source, None), watched)
        if not _outputs_depend_on_size(caller, source, output.shape[1]):
            widest = max(*source.schema.widths.values(), watched.widest_row)
            first_pass = caller.probe(source, FITTING_NODES), output
            return Fit(caller, output.shape[1], widest, None, first_pass, ambiguities)
        reason = "forward gives a number of outputs that depends on the graph"
    outputs = _one_answer(caller.converted(), _runner(source, reason, whole)).shape[1]
    return Fit(caller, outputs, outputs, reason, None, ambiguities)


def _outputs_depend_on_size(caller: Caller, source: GraphSource, outputs: int) -> bool:
    """Scores for every item, as in `z_user @ z_item.T`, have as many columns as there are items."""
    larger = caller.probe(source, _LARGER_NODES)
    with suppress(ModuleError):  # such a failure shows again when locality is judged
        return caller.converted().on(larger).shape[1] != outputs
    return False


def _callers(module: nn.Module, dataset: GraphSource, options: CallOptions) -> Iterator[Caller]:
    """Tries the features in their own types first, as PyG would give them, and then in fp32."""
    examples = {name: dataset.example_rows(name) for name in dataset.schema.widths}
    half = module if is_in_half_precision(module) else None
    module = widened(half) if half else module
    form = Form.of(dataset)
    for signature in signatures_for(module, dataset, options.inputs or {}):
        attributes = {
            k: v for k, v in dataset.attributes.items() if k.name in signature.attribute_names
        }
        as_given = Caller(
            module,
            options.node_type or dataset.schema.seed_type,
            signature,
            form,
            examples,
            dataset.form.flat_types,
            attributes,
            layer=options.layer,
            output_place=options.output_place,
            wide_features=dataset.form.wide_features,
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
        if dataset.form.sparse_layouts:
            yield as_given._replace(sparse_layouts=dataset.form.sparse_layouts)


def _with_own_tables(callers: list[Caller], dataset: GraphSource) -> Iterator[Caller]:
    """Treats a tensor with a row for each node as an attribute, so that it follows its nodes."""
    for caller in callers:
        tables = {}
        layers = dict(caller.module.named_modules())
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
        with suppress(ModuleError):
            if torch.equal(run(without.converted(), CallStack()), expected):
                caller = without
    return caller


def _first_that_runs(callers: list[Caller], run: Run) -> _Success | _Failure:
    """Runs copies, since a module may keep something of the first graph that it sees."""
    failures = []
    for caller in callers:
        trial = caller.converted()
        stack = CallStack()
        items: dict[int, Tensor] = {}
        try:
            run(noting_items(trial, items), stack)
        except ModuleError as error:
            failures.append(_Failure(caller, error.cause, stack))
        else:
            has_filled = lazy_parameters(trial.module) != lazy_parameters(caller.module)
            return _Success(trial if has_filled else caller, items)
    # Of equals this takes the likeliest signature's last, which had the right type of number.
    order = [caller.signature for caller in callers].index
    return max(
        reversed(failures), key=lambda each: (_progress(each), -order(each.caller.signature))
    )


def _progress(failure: _Failure) -> tuple[bool, bool, int]:
    """Dicts in place of tensors, or the reverse, fail by their type."""
    is_wrong_form = isinstance(failure.error, TypeError | AttributeError)
    return isinstance(failure.error, InputError), not is_wrong_form, len(failure.stack.calls)


def _precise_enough(caller: Caller, dataset: GraphSource) -> Caller:
    """Uses float64 where the module takes no wider type itself, and rounding would change it."""
    given = map(dataset.example_rows, caller.examples)
    if caller.exact_types or not any(differs_from_fp32(rows.dtype) for rows in given):
        return caller
    watched = _Watched()
    _runner(dataset, None)(caller.converted(), watched)
    widest = max(*dataset.schema.widths.values(), watched.widest_row)
    part = Part.of(dataset, caller.graph_in(dataset), caller.seed_type, 2, widest).probe
    wide = caller.all_in(torch.float64)
    with suppress(ModuleError):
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


class _Watched(CallStack):
    """Finds the widest row that a layer gives, and the first layer that draws random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.widest_row = 0
        self.random_layer: str | None = None
        self._state = torch.get_rng_state()

    def entered(self, call: Call) -> None:
        self._look_for_draws(self.calls[-2:][0])

    def returned(self, call: Call, output: object) -> None:
        self._look_for_draws(call)
        for rows in tensors_in(output):
            self.widest_row = max(self.widest_row, math.prod(rows.shape[1:]))

    def _look_for_draws(self, call: Call) -> None:
        if not (self.random_layer or torch.equal(self._state, torch.get_rng_state())):
            self.random_layer = str(call)


def _one_answer(caller: Caller, run: Run, watched: _Watched | None = None) -> Tensor:
    watched = watched or _Watched()
    first = run(caller, watched)
    second = run(caller, CallStack())
    layer = watched.random_layer
    if not agree(second, first, 0 if layer else 1e-4):
        raise InputError(
            f"the model's {layer or 'forward'} gives another output each time, although it "
            "is in eval mode. If that is F.dropout, to_hetero has frozen `self.training` into it; "
            "use nn.Dropout instead"
        )
    return first


def _plain_misfit(failure: _Failure, dataset: GraphSource) -> InputError | None:
    """Explains a failure that the size of the graph cannot have caused."""
    _, error, stack = failure
    if isinstance(error, InputError) and failure.caller.layer:
        return error
    graph = _describe(dataset.schema, dataset.form.featureless)
    cause = _cause(error)
    calls = stack.calls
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
    layer = calls[-1].layer
    rows = next(iter(calls[-1].arguments), None)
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


def _failure(failure: _Failure, dataset: GraphSource) -> InputError:
    caller, error, stack = failure
    if isinstance(error, InputError):
        return error
    if not stack.calls:
        return InputError(f"the model cannot be called: {_cause(error)}")
    return InputError(
        f"the model fails in {stack.calls[-1]}, with {type(error).__name__}: {_cause(error)}. Its "
        f"forward was given {_given(caller.signature)}, and "
        + _describe(dataset.schema, dataset.form.featureless)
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
