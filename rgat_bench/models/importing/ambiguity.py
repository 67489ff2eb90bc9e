"""Refuses an optional argument that an attribute of the edges could fill, until the user chooses.

Nothing tells whether the module was trained with it, and a guess would be a wrong answer.
"""

from contextlib import suppress

import torch
from torch import Tensor

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.models.importing.calling import Caller
from rgat_bench.models.importing.probes import Probe, agree
from rgat_bench.models.importing.signatures import ModelInputs, parameters_of


def require_no_ambiguity(
    caller: Caller, dataset: Dataset, inputs: ModelInputs, probe: Probe | None
) -> None:
    """Without a probe to try an argument on, any argument counts."""
    parameters = parameters_of(caller.module)
    free = [
        p
        for p in parameters
        if p.kind != p.VAR_POSITIONAL and not isinstance(p.default, int | float | str)
    ]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in free)
    settled = {*caller.signature.arguments, *inputs, *(f"{name}_dict" for name in inputs)}
    for attribute, values in dataset.attributes.items():
        if not attribute.is_of_edges or attribute.name in caller.signature.attribute_names:
            continue
        names = [each.name for each in free if each.kind != each.VAR_KEYWORD]
        names += [attribute.name, "edge_weight", "edge_attr"] if takes_any else []
        for name in (name for name in names if name not in settled):
            if not probe or _changes_output(caller, probe, name, values[:1].size or 1):
                raise InputError(
                    f"the graph has the edge attribute {attribute.name}, which would change the "
                    f"output as the model's optional {name}. If the model was trained with it, "
                    f"pair {name} with {attribute.name} in --model-inputs, and otherwise give "
                    "--ignore-edge-attributes"
                )


def _changes_output(caller: Caller, probe: Probe, argument: str, width: int) -> bool:
    expected = caller.on(probe)
    values = {r: 3 * torch.rand(e.shape[1], width) for r, e in probe.edge_index.items()}
    forms = Tensor.float, lambda v: v.squeeze(1).float(), lambda v: v.squeeze(1).long() % 2
    for form in (*forms, Tensor.double, lambda v: v.squeeze(1).double()):
        by_relation = {tuple(relation): form(each) for relation, each in values.items()}
        value = by_relation if caller.signature.takes_dicts else next(iter(by_relation.values()))
        with suppress(Exception):  # then the argument is for something else
            if not agree(caller.on(probe, **{argument: value}), expected):
                return True
    return False
