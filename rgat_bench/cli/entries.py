"""Words a command's flags and examples, for both the help and the reference."""

import re
from typing import NamedTuple, get_args

from pydantic.fields import FieldInfo

from rgat_bench.cli.commands import Command
from rgat_bench.cli.usage import USAGES
from rgat_bench.options.settings import as_typed, choices_of, flag, is_operand, may_stand_alone
from rgat_bench.runtime.flags import Sections


class Entry(NamedTuple):
    spelling: str
    meaning: str

    @classmethod
    def of(cls, name: str, field: FieldInfo) -> "Entry":
        return cls(_spelling(name, field), _meaning(field))


def synopsis(command: Command) -> str:
    options = command.settings.options()
    operands = [name.upper() for name, field in options.items() if is_operand(field)]
    return " ".join([command.program, *operands, "[flags]"])


def applying(command: Command, sections: Sections) -> Sections:
    """Leaves out the flags that the command reads, only to refuse or ignore them."""
    unused = USAGES[command.name].unused.split()
    return {
        heading: kept
        for heading, fields in sections.items()
        if (kept := {name: field for name, field in fields.items() if name not in unused})
    }


def example_lines(command: Command, width: int) -> list[str]:
    """Breaks a long example before a flag, so that it can still be pasted into a shell."""
    lines = []
    for example in USAGES[command.name].examples:
        lines.append(command.program)
        for part in filter(None, re.split(r" (?=--)", example)):
            if len(f"{lines[-1]} {part} \\") > width:
                lines[-1] += " \\"
                lines.append("   ")
            lines[-1] += f" {part}"
        if not example:
            lines[-1] += "    # needs no dataset"
    return lines


def _spelling(name: str, field: FieldInfo) -> str:
    if field.annotation is bool:
        return f"{flag(name)}, {flag(f'no_{name}')}" if field.default is True else flag(name)
    if may_stand_alone(field):
        return f"{flag(name)} [NAME]"
    if (choices := choices_of(field)) and _takes_a_number(field.annotation):
        choices.append("N")
    value = "|".join(dict.fromkeys(choices)) or name.rpartition("_")[2].upper()
    return value if is_operand(field) else f"{flag(name)} {value}"


def _meaning(field: FieldInfo) -> str:
    text = field.description or ""
    if field.is_required():
        return f"{text} (required)"
    if field.annotation is bool or field.default is None:
        return text
    return f"{text} (default: {as_typed(field.get_default(call_default_factory=True))})"


def _takes_a_number(kind: object) -> bool:
    return kind is int or any(map(_takes_a_number, get_args(kind)))
