"""Writes the reference of commands and flags from the settings. `make docs` runs it."""

import re
import sys
from collections import Counter
from pathlib import Path

from pydantic.fields import FieldInfo

from rgat_bench.backends.declarations import built_in_options
from rgat_bench.cli.commands import RUN, SUBCOMMANDS, Command
from rgat_bench.cli.entries import Entry, applying, example_lines, synopsis
from rgat_bench.options.settings import flag
from rgat_bench.runtime.flags import Parser, Sections

_WIDTH = 100
_INTRODUCTION = """\
# Commands and flags

<!-- `make docs` writes this page from the settings classes. Edit those, and not the page. -->

`--help` shows a command's usual flags, and `--help-all` shows every one. Every command takes
`--debug`, which shows tracebacks. `rgat-bench --version` shows the version. Each command is also a
[function in Python](api.md), where `--dataset-path` is the keyword `dataset_path`."""


def reference() -> str:
    commands = {
        command: applying(command, Parser(command.program, command.settings).sections)
        for command in (RUN, *SUBCOMMANDS.values())
    }
    shared = _shared(list(commands.values()))
    index = [(_link(_title(command)), command.about) for command in commands]
    parts = [_INTRODUCTION, _table("Command", index), "## Commands"]
    for command, sections in commands.items():
        parts += _command(command, sections, shared)
    parts.append("## Shared flags")
    for heading, fields in shared.items():
        parts += [f"### {_group_title(heading)}", _flags(fields)]
    parts += ["## Each backend's own flags", "These apply when the command uses that backend."]
    for backend, fields in built_in_options().items():
        parts += [f"### The {backend} backend", _flags(fields)] if fields else []
    return "\n\n".join(parts) + "\n"


def _shared(commands: list[Sections]) -> Sections:
    """Gathers the flags under each heading that several commands have."""
    users = Counter(heading for sections in commands for heading in sections)
    shared: Sections = {}
    for sections in commands:
        for heading, fields in sections.items():
            if heading and users[heading] > 1:
                shared.setdefault(heading, {}).update(fields)
    return shared


def _command(command: Command, sections: Sections, shared: Sections) -> list[str]:
    own = {
        name: field
        for heading, fields in sections.items()
        if heading not in shared
        for name, field in fields.items()
    }
    parts = [
        f"### {_title(command)}",
        f"`{synopsis(command)}`",
        command.about,
        "\n".join(["```text", *example_lines(command, _WIDTH), "```"]),
        _flags(own),
    ]
    groups = []
    for heading in filter(shared.__contains__, sections):
        lacking = [name for name in shared[heading] if name not in sections[heading] | own]
        exceptions = ", ".join(f"`{flag(name)}`" for name in lacking)
        groups.append(
            f"- {_link(_group_title(heading))}" + f", except {exceptions}" * bool(lacking)
        )
    return [*parts, "It also takes:", "\n".join(groups)] if groups else parts


def _title(command: Command) -> str:
    return "A run" if command is RUN else command.name


def _group_title(heading: str) -> str:
    return f"Flags for {heading}"


def _link(title: str) -> str:
    return f"[{title}](#{title.lower().replace(' ', '-')})"


def _flags(fields: dict[str, FieldInfo]) -> str:
    entries = (Entry.of(name, field) for name, field in fields.items())
    rows = [(f"`{spelling}`", _with_code(meaning)) for spelling, meaning in entries]
    return _table("Flag", rows)


def _with_code(text: str) -> str:
    return re.sub(r"(?<![\w`-])--[a-z][a-z-]*", r"`\g<0>`", text)


def _table(subject: str, rows: list[tuple[str, str]]) -> str:
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows)
    return "\n".join([f"| {subject} | Meaning |", "|---|---|", *(f"| {line} |" for line in lines)])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(reference())
