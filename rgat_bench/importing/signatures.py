"""Decides what each argument of a module's `forward` is given, by its name or else its place."""

import inspect
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NamedTuple

from torch import nn
from torch_geometric.typing import WITH_TORCH_SPARSE

from rgat_bench.errors import InputError
from rgat_bench.graph.source import EDGE_DATA, MATRIX, GraphSource, MatrixForm
from rgat_bench.graph.topology import ONLY_TYPE

Parameter = inspect.Parameter
ModelInputs = Mapping[str, str | None]
"""Names the attribute that fills an argument. None leaves the argument out."""

_WEIGHTS = "edge_weight"  # PyG's `ToSparseTensor` makes this the matrix's values
_USUAL = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("x", "edge_index")]


class Source(Enum):
    """An argument that is given none of these is given an attribute, by its name."""

    FEATURES = "x"
    EDGE_INDEX = "edge_index"
    MATRIX = MATRIX
    GRAPH = "data"
    NODES_TO_TRIM, EDGES_TO_TRIM = "num_sampled_nodes", "num_sampled_edges"
    """These are all zero, so that `trim_to_layer` keeps the whole of what it is given."""
    NOTHING = None


_Arguments = dict[str, Source | str]
_BY_NAME = {each.value: each for each in (Source.FEATURES, Source.EDGE_INDEX, Source.MATRIX)}
_COUNTS = (Source.NODES_TO_TRIM.value, Source.EDGES_TO_TRIM.value)
_EDGES = (Source.EDGE_INDEX, Source.MATRIX)


class Signature(NamedTuple):
    arguments: _Arguments
    positional: int
    """This many of the first arguments are given by their places."""
    takes_dicts: bool
    matrix_form: MatrixForm | None = None
    matrix_values: str = MATRIX
    """Names the attribute that has the matrix's values. Without it, they are all one."""
    graph_keys: frozenset[str] = frozenset()
    """A module that takes the whole graph reads these of its attributes."""

    @property
    def takes_graph(self) -> bool:
        return Source.GRAPH in self.arguments.values()

    @property
    def takes_matrix(self) -> bool:
        return Source.MATRIX in self.arguments.values() or MATRIX in self.graph_keys

    @property
    def attribute_names(self) -> set[str]:
        named = {source for source in self.arguments.values() if isinstance(source, str)}
        return named | self.graph_keys | ({self.matrix_values} if self.takes_matrix else set())


def parameters_of(module: nn.Module) -> list[Parameter]:
    """Unnamed arguments are taken to begin with the usual two. `*args` is one optional more."""
    try:
        listed = list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # TorchScript
        return _USUAL
    if any(each.kind == each.VAR_POSITIONAL for each in listed[:2]):
        listed = _USUAL + [each for each in listed if each.kind >= each.VAR_POSITIONAL]
    return [
        Parameter(p.name, p.POSITIONAL_ONLY, default=None) if p.kind == p.VAR_POSITIONAL else p
        for p in listed
    ]


def _in_order(parameters: list[Parameter], arguments: _Arguments) -> tuple[_Arguments, int]:
    """Also returns how many of them can be given by their places."""
    names = [each.name for each in parameters if each.name in arguments]
    places = (each.name in arguments and each.kind != each.KEYWORD_ONLY for each in parameters)
    return {name: arguments[name] for name in [*names, *arguments]}, [*places, False].index(False)


def extended(signature: Signature, module: nn.Module, more: Mapping[str, str]) -> Signature:
    arguments, positional = _in_order(parameters_of(module), {**signature.arguments, **more})
    return signature._replace(arguments=arguments, positional=positional)


def signatures_for(
    module: nn.Module, dataset: GraphSource, inputs: ModelInputs
) -> Iterator[Signature]:
    """Yields the ways in which the module might be called, with the likeliest first."""
    schema = dataset.schema
    forms = [True]
    parameters = parameters_of(module)
    if len(schema.widths) == len(schema.relations) == 1:
        forms = [False, True] if schema.seed_type == ONLY_TYPE else [True, False]
    for arguments in _assignments(parameters, dataset, inputs):
        for takes_dicts in forms:
            signature = Signature(*_in_order(parameters, arguments), takes_dicts)
            yield from _with_edges(signature, dataset)


def _assignments(
    given: list[Parameter], dataset: GraphSource, inputs: ModelInputs
) -> Iterator[_Arguments]:
    """A first argument gets the features before it gets an attribute of its name, such as `h`."""
    names = {attribute.name for attribute in dataset.attributes}
    requested = _requested(given, inputs, names)
    stems = [each.name.removesuffix("_dict") for each in given]
    has_features = "x" in stems or Source.FEATURES in requested.values()
    rivals = [key for key in dataset.attributes if [key.name] == stems[:1] and not key.is_of_edges]
    if rivals and not has_features and given[0].name not in requested:
        owner, name = rivals[0]
        is_featureless = str(owner) in dataset.form.featureless
        shape = dataset.attributes[rivals[0]].shape
        if (
            len(given) > 1
            and not is_featureless
            and shape[1:] == (dataset.schema.widths[str(owner)],)
        ):
            raise InputError(
                f"the model's {given[0].name} could take the graph's x or its {name}; pair it "
                "with one of them in --model-inputs"
            )
        for arguments in _filled(given, dataset, requested, names - {name}):
            if not (is_featureless and Source.FEATURES in arguments.values()):
                yield arguments
    yield from _filled(given, dataset, requested, names)


def _filled(
    given: list[Parameter], dataset: GraphSource, requested: _Arguments, names: set[str]
) -> Iterator[_Arguments]:
    is_required = {p.name: p.default is p.empty for p in given if p.kind != p.VAR_KEYWORD}
    found = dict(requested)
    stems = {name: name.removesuffix("_dict") for name in is_required if name not in found}
    for name, stem in stems.items():
        if stem in _BY_NAME and not set(found.values()) & set(
            _EDGES if stem != "x" else [Source.FEATURES]
        ):
            found[name] = _BY_NAME[stem]
        elif stem in names and is_required[name]:
            found[name] = stem
        elif stem.removesuffix("_per_hop") in _COUNTS and is_required[name]:
            found[name] = Source(stem.removesuffix("_per_hop"))
    free = [n for n in list(is_required)[:2] if n not in found and stems[n] not in EDGE_DATA]

    def complete(arguments: _Arguments) -> _Arguments:
        if missing := [n for n in is_required if is_required[n] and n not in arguments]:
            known = ", ".join(sorted(names)) or "none"
            raise InputError(
                f"the model's forward needs {missing[0]}, and the graph has no attribute of that "
                f"name; --model-inputs can name one of those that it has: {known}"
            )
        return {n: s for n, s in arguments.items() if s != Source.NOTHING or is_required.get(n)}

    if found == requested and free and not any(is_required[n] for n in free[1:]):
        yield complete(found | {free[0]: Source.GRAPH})
    if free and Source.FEATURES not in found.values():
        found[free.pop(0)] = Source.FEATURES
    if free and not set(_EDGES) & set(found.values()):
        if dataset.form.has_edge_index and MATRIX in names:
            raise InputError(
                f"the model's {free[0]} could take the graph's edge_index or its {MATRIX}, which "
                "has weights; pair it with one of them in --model-inputs"
            )
        found[free[0]] = Source.EDGE_INDEX
    yield complete(found)
    # An optional argument is not ambiguous if the module cannot run without it.
    if more := {n: stem for n, stem in stems.items() if stem in names and n not in found}:
        yield complete(found | more)


def _requested(parameters: list[Parameter], inputs: ModelInputs, names: set[str]) -> _Arguments:
    known = [each.name for each in parameters]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    found: _Arguments = {}
    for argument, name in inputs.items():
        argument = (
            f"{argument}_dict"
            if argument not in known and f"{argument}_dict" in known
            else argument
        )
        if argument not in known and not takes_any:
            raise InputError(
                f"--model-inputs names {argument}, and the model's forward takes {', '.join(known)}"
            )
        if name is not None and name not in {*names, *_BY_NAME}:
            raise InputError(
                f"--model-inputs names the attribute {name}, and the graph has "
                f"{', '.join(sorted(names)) or 'none'}"
            )
        found[argument] = Source.NOTHING if name is None else _BY_NAME.get(name, name)
    return found


def _with_edges(signature: Signature, dataset: GraphSource) -> Iterator[Signature]:
    """The edges keep the form that the user gave them in, if the module takes that."""

    def taking(source: Source, form: MatrixForm | None = None) -> Signature:
        arguments = {n: source if s in _EDGES else s for n, s in signature.arguments.items()}
        return signature._replace(arguments=arguments, matrix_form=form)

    form = dataset.form.matrix_form
    sources = signature.arguments.values()
    if Source.GRAPH in sources:
        edges = {"edge_index"} if dataset.form.has_edge_index else set()
        names = {name for _, name in dataset.attributes if name != MATRIX} | edges
        has_matrix = form not in (None, "other edges")
        yield signature._replace(
            matrix_form=form, graph_keys=frozenset(names | ({MATRIX} if has_matrix else set()))
        )
    elif Source.MATRIX in sources and form == "other edges":
        raise InputError(
            f"the graph has an edge_index and an {MATRIX} that is dense or has other edges; delete "
            "the one that the model does not take"
        )
    elif form and (Source.MATRIX in sources or not dataset.form.has_edge_index):
        yield taking(Source.MATRIX, form)
        if not any(name == MATRIX for _, name in dataset.attributes):
            yield taking(Source.EDGE_INDEX)
    elif Source.MATRIX in sources:
        names = {name for _, name in dataset.attributes}
        if _WEIGHTS in names and _WEIGHTS not in sources:
            signature = signature._replace(matrix_values=_WEIGHTS)
        else:
            yield taking(Source.EDGE_INDEX)
        yield from (taking(Source.MATRIX, each) for each in _made_forms())
    else:
        yield signature


def _made_forms() -> list[MatrixForm]:
    """These are in the order in which `ToSparseTensor` chooses."""
    return ["SparseTensor", "csr"] if WITH_TORCH_SPARSE else ["csr"]
