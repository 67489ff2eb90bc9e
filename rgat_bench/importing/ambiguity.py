"""Refuses an optional argument that an attribute could fill, until the user chooses.

Nothing tells whether the module was trained with it, and a guess would be a wrong answer.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.importing.calling import Caller
from rgat_bench.importing.probes import FITTING_NODES, agree
from rgat_bench.importing.signatures import ModelInputs, extended, parameters_of

_Form = Callable[[Tensor], Tensor]
_RANDOM_FORMS: tuple[_Form, ...] = (
    Tensor.float,
    Tensor.double,
    lambda values: values.squeeze(1).float(),
    lambda values: values.squeeze(1).double(),
    lambda values: values.squeeze(1).long() % 2,
)


def require_no_ambiguity(
    caller: Caller, dataset: Dataset, inputs: ModelInputs, can_probe: bool
) -> None:
    """If the module cannot be tried on a small graph, any argument counts."""
    of_edges = {key.name for key in dataset.attributes if key.is_of_edges}
    possible = list(_possible_pairs(caller, dataset, inputs))
    expected = caller.on(caller.probe(dataset, FITTING_NODES)) if possible and can_probe else None
    for pairs in possible:
        if expected is None or _changes_output(caller, dataset, pairs, expected):
            argument, name = next(iter(pairs.items()))
            otherwise = (
                "give --ignore-edge-attributes" if name in of_edges else "pair it with nothing"
            )
            raise InputError(
                f"the graph has the attribute {name}, which would change the output as the "
                f"model's optional {argument}. If the model was trained with it, pair {argument} "
                f"with {name} in --model-inputs, and otherwise {otherwise}"
            )


def _possible_pairs(
    caller: Caller, dataset: Dataset, inputs: ModelInputs
) -> Iterator[dict[str, str]]:
    """Any attribute may fill an argument of its own name, and one of the edges may fill any."""
    settled = {*caller.signature.arguments, *inputs, *(f"{name}_dict" for name in inputs)}
    parameters = [each for each in parameters_of(caller.module) if each.name not in settled]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    parameters = [each for each in parameters if each.kind != each.VAR_KEYWORD]
    unread = [key for key in dataset.attributes if key.name not in caller.signature.attribute_names]
    names = {key.name for key in unread}
    stems = {each.name: each.name.removesuffix("_dict") for each in parameters}
    by_name = {argument: stem for argument, stem in stems.items() if stem in names}
    yield from ({argument: name} for argument, name in by_name.items())
    if len(by_name) > 1:
        yield by_name
    for name in dict.fromkeys(key.name for key in unread if key.is_of_edges):
        arguments = [p.name for p in parameters if not isinstance(p.default, int | float | str)]
        for stem in (name, "edge_weight", "edge_attr") if takes_any else ():
            arguments += [stem, f"{stem}_dict"] if caller.signature.takes_dicts else [stem]
        if not name.endswith("mask"):  # these are mostly the splits of a task on the edges
            untried = (a for a in arguments if a not in settled and by_name.get(a) != name)
            yield from ({each: name} for each in dict.fromkeys(untried))


def _changes_output(
    caller: Caller, dataset: Dataset, pairs: dict[str, str], expected: Tensor
) -> bool:
    """Also tries random rows, since the user's own may hide it, as weights of one would."""
    added = {key: rows for key, rows in dataset.attributes.items() if key.name in pairs.values()}
    trial = caller._replace(
        signature=extended(caller.signature, caller.module, pairs),
        attributes=caller.attributes | added,
    )
    probe = trial.probe(dataset, FITTING_NODES)
    rows = {key: probe.attributes[key] for key in added}
    generator = torch.Generator().manual_seed(0)
    random = {
        key: 3 * torch.rand(len(own), math.prod(own.shape[1:]), generator=generator)
        for key, own in rows.items()
    }
    forms = ({key: form(values) for key, values in random.items()} for form in _RANDOM_FORMS)
    for each in (rows, *forms):
        with suppress(Exception):  # then the argument is for something else
            if not agree(trial.on(probe._replace(attributes=probe.attributes | each)), expected):
                return True
    return False
