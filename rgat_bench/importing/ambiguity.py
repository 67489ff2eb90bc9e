"""Refuses an optional argument that an attribute could fill, until the user chooses.

Nothing tells whether the module was trained with it, and a guess would be a wrong answer.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from rgat_bench.graph.source import GraphSource
from rgat_bench.importing.calling import Caller, ModuleError, users_code
from rgat_bench.importing.probes import FITTING_NODES, Probe, agree
from rgat_bench.importing.signatures import ModelInputs, extended, parameters_of

_OF_A_TASK = "mask", "edge_label", "edge_label_time"
_Form = Callable[[Tensor], Tensor]
_RANDOM_FORMS: tuple[_Form, ...] = (
    Tensor.float,
    Tensor.double,
    lambda values: values.squeeze(1).float(),
    lambda values: values.squeeze(1).double(),
    lambda values: values.squeeze(1).long() % 2,
)


def find_ambiguities(
    caller: Caller, dataset: GraphSource, inputs: ModelInputs, can_probe: bool
) -> dict[str, str]:
    """Gives the refusal for each type whose output an optional argument would change.

    If the module cannot be tried on a small graph, any argument counts.
    """
    of_edges = {key.name for key in dataset.attributes if key.is_of_edges}
    possible = list(_possible_pairs(caller, dataset, inputs))
    expected = None
    if possible and can_probe:
        caller = caller.converted()
        expected = _outputs(caller, caller.probe(dataset, FITTING_NODES))
    refusals: dict[str, str] = {}
    for pairs in possible:
        argument, name = next(iter(pairs.items()))
        otherwise = "give --ignore-edge-attributes" if name in of_edges else "pair it with nothing"
        refusal = (
            f"the graph has the attribute {name}, which would change the output as the model's "
            f"optional {argument}. If the model was trained with it, pair {argument} with {name} "
            f"in --model-inputs, and otherwise {otherwise}"
        )
        changed = _changed_types(caller, dataset, pairs, expected) if expected else caller.examples
        refusals = dict.fromkeys(changed, refusal) | refusals
    return refusals


def _outputs(caller: Caller, probe: Probe) -> dict[str, Tensor]:
    given = probe.copied()
    with users_code():
        typed = caller.typed(given)
        return caller.outputs_by_type(caller.returned(typed), typed.x)


def _possible_pairs(
    caller: Caller, dataset: GraphSource, inputs: ModelInputs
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
        is_the_time = dataset.clock and name == dataset.clock.attribute
        if not (is_the_time or name.endswith(_OF_A_TASK)):
            untried = (a for a in arguments if a not in settled and by_name.get(a) != name)
            yield from ({each: name} for each in dict.fromkeys(untried))


def _changed_types(
    caller: Caller, dataset: GraphSource, pairs: dict[str, str], expected: dict[str, Tensor]
) -> set[str]:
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
    changed = set()
    for each in (rows, *forms):
        with suppress(ModuleError):  # then the argument is for something else
            found = _outputs(trial, probe._replace(attributes=probe.attributes | each))
            changed |= {t for t in expected.keys() & found if not agree(found[t], expected[t])}
    return changed
