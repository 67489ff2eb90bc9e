"""Starts the program. Errors become exit codes here and nowhere else."""

import re
import shutil
import signal
import sys
import textwrap
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from rgat_bench import __version__
from rgat_bench.cli.commands import RUN, SUBCOMMANDS, has_passed
from rgat_bench.cli.help import add_help
from rgat_bench.errors import InputError, RunError, explained
from rgat_bench.host.limits import require_supported_system
from rgat_bench.records.progress import log
from rgat_bench.runtime.flags import Parser

_SUCCESS = 0
_FAILED = 1
_BAD_INPUT = 2
_NOT_PASSED = 3
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        require_supported_system()
        text, is_passed = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except InputError as error:
        return _fail(f"error: {error}", _BAD_INPUT)
    except RunError as error:
        return _fail(f"failed: {error}", _FAILED)
    except KeyboardInterrupt:
        return _fail("Interrupted.", _INTERRUPTED)
    if text:
        print(_fitted(text, sys.stdout))
    return _SUCCESS if is_passed else _NOT_PASSED


def _dispatch(arguments: list[str]) -> tuple[str, bool]:
    command = RUN
    if arguments and not arguments[0].startswith("-"):
        if (name := arguments.pop(0)) not in SUBCOMMANDS:
            raise InputError(f"there is no command {name!r}; choose from {', '.join(SUBCOMMANDS)}")
        command = SUBCOMMANDS[name]
    parser = Parser(command.program, command.settings)
    add_help(parser, command)
    if command is RUN:
        parser.add_argument("--version", action="version", version=__version__)
    if not (passes_debug := "debug" in command.settings.options()):
        parser.add_argument("--debug", action="store_true")
    options = parser.options(arguments)
    sys.path.append(str(Path.cwd()))  # `serve` imports `module:factory` in this process
    from rgat_bench.cli.display import showing_progress  # --help does not need rich

    with showing_progress(
        options.get("debug", False) if passes_debug else options.pop("debug", False)
    ):
        try:
            result = command.call(options)
            return command.show(result), has_passed(result)
        except Exception as error:
            log.debug(traceback.format_exc())
            raise explained(error) from None


def _fail(message: str, status: int) -> int:
    print(_fitted(message, sys.stderr), file=sys.stderr)
    return status


def _fitted(text: str, stream: TextIO) -> str:
    """On a terminal, wraps long lines between words, under the text that follows their label."""
    if not stream.isatty():
        return text
    width = shutil.get_terminal_size().columns
    lines = []
    for line in text.splitlines():
        label = re.match(r".{0,20}\s\s+", line)
        indent = " " * min(label.end() if label else 2, width // 2)
        options = {
            "subsequent_indent": indent,
            "break_long_words": False,
            "break_on_hyphens": False,
        }
        lines.append(textwrap.fill(line, width, **options))  # type: ignore[arg-type]
    return "\n".join(lines)
