"""Decides what each argument of a module's `forward` is given, by its name or else its place."""

import inspect
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NamedTuple

from torch import nn
from torch_geometric.typing import WITH_TORCH_SPARSE

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import MATRIX, Dataset, MatrixForm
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


_BY_NAME = {each.value: each for each in (Source.FEATURES, Source.EDGE_INDEX, Source.MATRIX)}
_COUNTS = (Source.NODES_TO_TRIM.value, Source.EDGES_TO_TRIM.value)
_EDGES = (Source.EDGE_INDEX, Source.MATRIX)


class Signature(NamedTuple):
    arguments: dict[str, Source | str]
    positional: int
    """This many of the first arguments are given by their places."""
    takes_dicts: bool
    matrix_form: MatrixForm | None = None
    matrix_values: str = MATRIX
    """Names the attribute that has the matrix's values. Without it, they are all one."""
    graph_keys: frozenset[str] = frozenset()
    """A module that takes the whole graph reads these of its attributes."""

    @property
    def takes_matrix(self) -> bool:
        return Source.MATRIX in self.arguments.values() or MATRIX in self.graph_keys

    @property
    def attribute_names(self) -> set[str]:
        named = {source for source in self.arguments.values() if isinstance(source, str)}
        return named | self.graph_keys | ({self.matrix_values} if self.takes_matrix else set())


def parameters_of(module: nn.Module) -> list[Parameter]:
    """A `forward` that does not name its arguments is taken to have the usual two."""
    try:
        listed = list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # TorchScript
        return _USUAL
    if not any(each.kind == each.VAR_POSITIONAL for each in listed[:2]):
        return listed
    return _USUAL + [each for each in listed if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]


def signatures_for(module: nn.Module, dataset: Dataset, inputs: ModelInputs) -> Iterator[Signature]:
    """Yields the ways in which the module might be called, with the likeliest first."""
    schema, forms, parameters = dataset.schema, [True], parameters_of(module)
    if len(schema.widths) == len(schema.relations) == 1:
        forms = [False, True] if schema.seed_type == ONLY_TYPE else [True, False]
    for arguments in _assignments(parameters, dataset, inputs):
        places = (each.name in arguments and each.kind != each.KEYWORD_ONLY for each in parameters)
        positional = [*places, False].index(False)
        for takes_dicts in forms:
            yield from _with_edges(Signature(arguments, positional, takes_dicts), dataset)


def _assignments(
    given: list[Parameter], dataset: Dataset, inputs: ModelInputs
) -> Iterator[dict[str, Source | str]]:
    names = {attribute.name for attribute in dataset.attributes}
    parameters = [p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    found = _requested(given, inputs, names)
    is_required = {p.name: p.default is p.empty for p in parameters}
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
    free = [name for name in list(is_required)[:2] if name not in found]

    def in_order(arguments: dict[str, Source | str]) -> dict[str, Source | str]:
        if missing := [n for n in is_required if is_required[n] and n not in arguments]:
            known = ", ".join(sorted(names)) or "none"
            raise InputError(
                f"the model's forward needs {missing[0]}, and the graph has no attribute of that "
                f"name; --model-inputs can name one of those that it has: {known}"
            )
        kept = {n: s for n, s in arguments.items() if s != Source.NOTHING or is_required.get(n)}
        return {name: kept[name] for name in [*is_required, *kept] if name in kept}

    if not found.keys() - inputs.keys() and free and not any(is_required[n] for n in free[1:]):
        yield in_order(found | {free[0]: Source.GRAPH})
    for sources in ([Source.FEATURES], _EDGES):
        if free and not set(sources) & set(found.values()):
            found[free.pop(0)] = sources[0]
    yield in_order(found)
    # An optional argument is not ambiguous if the module cannot run without it.
    if more := {n: stem for n, stem in stems.items() if stem in names and n not in found}:
        yield in_order(found | more)


def _requested(
    parameters: list[Parameter], inputs: ModelInputs, names: set[str]
) -> dict[str, Source | str]:
    known = [each.name for each in parameters]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    found: dict[str, Source | str] = {}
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


def _with_edges(signature: Signature, dataset: Dataset) -> Iterator[Signature]:
    """The edges keep the form that the user gave them in, if the module takes that."""

    def taking(source: Source, form: MatrixForm | None = None) -> Signature:
        arguments = {n: source if s in _EDGES else s for n, s in signature.arguments.items()}
        return signature._replace(arguments=arguments, matrix_form=form)

    form, sources = dataset.matrix_form, signature.arguments.values()
    if Source.GRAPH in sources:
        edges = {"edge_index"} if dataset.has_edge_index else set()
        names = {name for _, name in dataset.attributes if name != MATRIX} | edges
        has_matrix = form not in (None, "other edges")
        yield signature._replace(
            matrix_form=form, graph_keys=frozenset(names | ({MATRIX} if has_matrix else set()))
        )
    elif Source.MATRIX in sources and form == "other edges":
        raise InputError(
            f"the graph has an edge_index and an {MATRIX}, whose edges differ; delete the one "
            "that the model does not take"
        )
    elif form and (Source.MATRIX in sources or not dataset.has_edge_index):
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
