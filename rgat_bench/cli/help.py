"""Prints `--help`, which fits two screens, and `--help-all`."""

import argparse
import shutil
import sys
import textwrap
from collections.abc import Iterable

from rgat_bench.cli.commands import RUN, SUBCOMMANDS, Command
from rgat_bench.cli.entries import Entry, applying, example_lines, synopsis
from rgat_bench.cli.usage import USAGES
from rgat_bench.runtime.flags import Parser, Sections

_NARROWEST = 60
_WIDEST = 100
_FLAG_COLUMN = 24
_COMMAND_COLUMN = 14


def add_help(parser: Parser, command: Command) -> None:
    class Show(argparse.Action):
        def __call__(self, *_: object, **__: object) -> None:
            width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)
            sys.stdout.write(_page(command, parser.sections, self.const, width))
            parser.exit()

    parser.add_argument("-h", "--help", action=Show, nargs=0, const=False)
    parser.add_argument("--help-all", action=Show, nargs=0, const=True)


def _page(command: Command, sections: Sections, shows_all: bool, width: int) -> str:
    examples = (f"  {line}" for line in example_lines(command, width - 2))
    parts = [
        f"usage: {synopsis(command)}\n{textwrap.fill(command.about, width)}",
        "\n".join(["examples:", *examples]),
    ]
    if command is RUN:
        commands = (Entry(name, other.about) for name, other in SUBCOMMANDS.items())
        parts.append(_listing("commands, each with --help", commands, _COMMAND_COLUMN, width))
    sections = applying(command, sections)
    is_short = bool(USAGES[command.name].usual) and not shows_all
    shown = _usual(command, sections) if is_short else sections
    entries = {
        heading: [Entry.of(name, field) for name, field in fields.items()]
        for heading, fields in shown.items()
    }
    entries.setdefault("", []).extend(_of_the_program(command, is_short))
    for heading, listed in entries.items():
        parts.append(_listing(heading or "flags", listed, _FLAG_COLUMN, width))
    return "\n\n".join(parts) + "\n"


def _usual(command: Command, sections: Sections) -> Sections:
    """Keeps the usual flags, and those of any backend that the user has named."""
    options = command.settings.options()
    usual = {name: options[name] for name in USAGES[command.name].usual.split()}
    of_backends = {
        heading: own
        for heading, fields in sections.items()
        if (own := {name: field for name, field in fields.items() if name not in options})
    }
    return {"": usual} | of_backends


def _of_the_program(command: Command, is_short: bool) -> list[Entry]:
    """Lists the flags that no settings class has."""
    if is_short:
        return [Entry("--help-all", "list every flag")]
    debug = [] if "debug" in command.settings.options() else [Entry("--debug", "show tracebacks")]
    return [Entry("--version", "show the version"), *debug] if command is RUN else debug


def _listing(title: str, entries: Iterable[Entry], column: int, width: int) -> str:
    lines = [f"{title}:"]
    for spelling, meaning in entries:
        label = f"  {spelling}"
        wrapped = textwrap.wrap(meaning, width - column, break_on_hyphens=False)
        if wrapped and len(label) + 2 <= column:
            label = label.ljust(column) + wrapped.pop(0)
        lines += [label, *(" " * column + line for line in wrapped)]
    return "\n".join(lines)
