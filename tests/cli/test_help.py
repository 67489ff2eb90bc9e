"""The help is short, its examples are real, and the reference says what the settings do."""

import re
import shlex
import subprocess
import sys

import pytest

from rgat_bench.cli.commands import RUN, SUBCOMMANDS
from rgat_bench.cli.main import main
from rgat_bench.cli.reference import reference
from rgat_bench.cli.usage import USAGES
from rgat_bench.options.settings import flag, has_flag, is_operand
from rgat_bench.runtime.flags import Parser
from tests.support import ROOT

COMMANDS = {"run": RUN} | SUBCOMMANDS
each_command = pytest.mark.parametrize("name", COMMANDS)


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def show(name, *flags):
        with pytest.raises(SystemExit) as exit_:
            main([*COMMANDS[name].program.split()[1:], *flags])
        assert exit_.value.code == 0
        return capsys.readouterr().out

    return show


def flags_in(page):
    return set(re.findall(r"^  (--[\w-]+)", page, re.M))


@each_command
def test_help_fits_two_screens_and_says_if_there_is_more(name, shown):
    page = shown(name, "--help")
    assert page == shown(name, "-h")
    assert len(page.splitlines()) <= 60
    assert max(map(len, page.splitlines())) <= 80
    assert "--help-all" in flags_in(page) or page == shown(name, "--help-all")
    assert page.count("(required)") == shown(name, "--help-all").count("(required)")


def test_the_programs_help_lists_every_command(shown):
    assert set(re.findall(r"^  (\w+)  ", shown("run", "--help"), re.M)) == set(SUBCOMMANDS)


@each_command
def test_help_all_has_every_flag_that_applies(name, shown):
    options = COMMANDS[name].settings.options()
    every = {flag(n) for n, field in options.items() if has_flag(field) and not is_operand(field)}
    unused = set(map(flag, USAGES[name].unused.split()))
    assert unused <= every
    listed = flags_in(shown(name, "--help-all"))
    assert listed - {"--version"} == every - unused | {"--debug"}
    assert flags_in(shown(name, "--help")) - {"--help-all"} <= listed


@each_command
def test_the_examples_can_be_pasted(name, shown):
    command = COMMANDS[name]
    examples = shown(name, "--help").split("examples:\n")[1].split("\n\n")[0]
    for line in examples.replace("\\\n", "").splitlines():
        words = shlex.split(line.strip().removeprefix(command.program), comments=True)
        command.settings.of(Parser(command.program, command.settings).options(words))


def test_a_hidden_flag_is_still_read_and_refused_by_name(shown, capsys):
    assert "--recommend" not in flags_in(shown("serve", "--help-all"))
    assert main(["serve", "--recommend", "3"]) == 2
    assert "--recommend does not apply to a server" in capsys.readouterr().err


@pytest.mark.parametrize("asking", ["--help", "--help-all"])
def test_a_named_backends_flags_are_shown(asking, shown):
    assert "--url" not in flags_in(shown("run", asking))
    assert "--url" in flags_in(shown("run", "--backend", "http", asking))


def test_no_help_imports_torch():
    program = """
import contextlib, sys
from rgat_bench.cli.main import SUBCOMMANDS, main
for command in [[], *([name] for name in SUBCOMMANDS)]:
    for asking in "--help", "--help-all":
        with contextlib.suppress(SystemExit):
            main([*command, asking])
assert not {"torch", "numba"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert not done.returncode, done.stderr


def test_the_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == reference(), "Run `make docs`."
