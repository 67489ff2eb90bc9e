"""Reads the blocks of the README and the docs, and splits shell blocks into their commands."""

import re
import shlex
from contextlib import suppress
from string import Template
from typing import NamedTuple

from tests.support import ROOT

PAGES = [
    str(page.relative_to(ROOT)) for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
]
_NUMBER = re.compile(r"\b[0-9a-f]{12}\b|-?\d[\d,.]*(e[-+]\d+)?")  # the first is a model's version


class Block(NamedTuple):
    language: str
    text: str


def blocks_of(page):
    found = re.findall(r"^ *```(.*?)\n(.*?)^ *```", (ROOT / page).read_text(), re.S | re.M)
    return [Block(*each) for each in found]


def first_block(page, language):
    return next(block.text for block in blocks_of(page) if block.language == language)


def commands_of(script, variables):
    """Yields each command's words. Assignments go into `variables`, which outlive the block."""
    for words in _split(script.replace("\\\n", " "), variables):
        if len(words) == 1 and "=" in words[0]:
            variables.update([words[0].split("=", 1)])
        elif words:
            yield words


def _split(script, variables):
    """A command goes on over further lines while one of its quotes is open."""
    command = ""
    for line in script.splitlines(keepends=True):
        command += line
        with suppress(ValueError):
            words = shlex.split(Template(command).substitute(variables), comments=True)
            command = ""
        if not command:
            yield words
    assert not command, f"a shell cannot read {command}"


def shows(shown, printed):
    """Says whether each line was printed, in order. Numbers may differ, and `...` skips lines."""

    def outline(text):
        lines = (_NUMBER.sub("0", line).split() for line in text.splitlines())
        return (words for words in lines if words not in ([], ["..."]))

    rest = outline(printed)
    return all(line in rest for line in outline(shown))
