"""Checks, on a small graph, that a module can run on the dataset's sampled subgraphs."""

from torch import Tensor, nn
from torch_geometric.nn import HeteroConv

from rgat_bench.errors import InputError
from rgat_bench.graph.topology import ONLY_TYPE, Schema
from rgat_bench.models.modules.calling import Call, Caller, CallStack
from rgat_bench.models.modules.probes import Probe, agree
from rgat_bench.progress import log

_PROBE_NODES = 19
_RENUMBERING_TOLERANCE = 1e-2  # only rounding may differ, and a true dependence is far larger


def fit_caller(module: nn.Module, schema: Schema, featureless: frozenset[str]) -> Caller:
    """Finds whether the module takes tensors or dicts, or says why it cannot take this graph."""
    _require_relations(module, schema)
    forms = [True]
    if len(schema.widths) == len(schema.relations) == 1:
        forms = [False, True] if schema.seed_type == ONLY_TYPE else [True, False]
    probe, refusals = Probe.random(schema, _PROBE_NODES), []
    for takes_dicts in forms:
        caller, stack = Caller(module, schema.seed_type, takes_dicts, featureless), CallStack()
        try:
            with stack.watching(module):
                output = probe.given_to(caller)
        except InputError:
            raise
        except Exception as error:
            refusals.append((len(stack.calls), _refusal(error, stack.calls, schema, featureless)))
        else:
            _require_any_numbering(caller, probe, output)
            return caller
    raise max(refusals, key=lambda refusal: refusal[0])[1]  # the form that got furthest


def _require_relations(module: nn.Module, schema: Schema) -> None:
    """`HeteroConv` would skip a missing relation without a word."""
    for name, layer in module.named_modules():
        relations = layer.convs.keys() if isinstance(layer, HeteroConv) else ()
        if missing := [relation for relation in relations if relation not in schema.relations]:
            raise InputError(
                f"the model's {name or 'HeteroConv'} needs the relation {missing[0]}; "
                + _describe(schema, frozenset())
            )


def _require_any_numbering(caller: Caller, probe: Probe, output: Tensor) -> None:
    if not agree(probe.given_to(caller), output):
        log.warning("The model gives another output each time, although it is in eval mode.")
    elif not agree(probe.backwards().given_to(caller).flip(0), output, _RENUMBERING_TOLERANCE):
        raise InputError(
            "the model's output depends on how the nodes are numbered, and sampling renumbers "
            "them; if it keeps an embedding for each node, put those rows in the graph's `x`"
        )


def _refusal(
    error: Exception, calls: list[Call], schema: Schema, featureless: frozenset[str]
) -> InputError:
    graph, cause = _describe(schema, featureless), str(error).partition("\n")[0]
    if isinstance(error, KeyError):
        return InputError(f"the model needs the type {cause}; {graph}")
    for call in calls[1:]:
        ends = call.arguments[0] if call.arguments and type(call.arguments[0]) is tuple else ()
        if any(argument is None for argument in (*ends, *call.arguments[:2])):
            return InputError(f"the model's {call} needs a type that is missing; {graph}")
    if not calls:
        return InputError(f"the model cannot be called: {cause}")
    layer, rows = calls[-1].layer, next(iter(calls[-1].arguments), None)
    wanted = getattr(layer, "in_features", getattr(layer, "in_channels", None))
    if isinstance(rows, Tensor) and isinstance(wanted, int) and 0 < wanted != rows.shape[-1]:
        return InputError(
            f"the model's {calls[-1]} takes {wanted:,} features, and is given "
            f"{rows.shape[-1]:,}; {graph}"
        )
    return InputError(
        f"the model fails in {calls[-1]}, with {type(error).__name__}: {cause}. Its forward must "
        f"take (x, edge_index) or their dicts, and {graph}"
    )


def _describe(schema: Schema, featureless: frozenset[str]) -> str:
    if list(schema.widths) == [ONLY_TYPE]:
        return f"the graph has one node type, with {schema.widths[ONLY_TYPE]:,} features"
    types = (
        f"{name} ({'no' if name in featureless else f'{width:,}'} features)"
        for name, width in schema.widths.items()
    )
    relations = ", ".join(str(tuple(relation)) for relation in schema.relations)
    return f"the graph has the types {', '.join(types)} and the relations {relations}"
