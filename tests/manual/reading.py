"""Reads the blocks of the README and the docs, and splits shell blocks into their commands."""

import re
import shlex
from string import Template
from typing import NamedTuple

from tests.support import ROOT

PAGES = [
    str(page.relative_to(ROOT)) for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
]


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
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(Template(line).substitute(variables), comments=True)
        if len(words) == 1 and "=" in words[0]:
            variables.update([words[0].split("=", 1)])
        elif words:
            yield words
