"""Turns one side of a comparison, given as flags, keywords or a command, into timed trials."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from rgat_bench.analysis.trials import Trial, command_trial, own_trial
from rgat_bench.errors import InputError
from rgat_bench.parcels import objects_among
from rgat_bench.runtime.flags import Parser, as_flags
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.tuned import with_tuned
from rgat_bench.settings import DEFAULT_BATCH_SIZE, flag

_SET_BY_COMPARE = "output count time quick accuracy trace user_conf audit_conf"


class Side:
    def __init__(self, name: str, given: str | Mapping[str, Any], common: dict[str, Any]) -> None:
        text = given.strip() if isinstance(given, str) else ""
        self._command = text if text and not text.startswith("-") else None
        own = {} if self._command else _options(name, given, common.get("backend"))
        if stray := [option for option in _SET_BY_COMPARE.split() if option in own]:
            raise InputError(f"--{name} cannot have {flag(stray[0])}, which compare sets itself")
        self._options = common | own
        if self._command and (objects := objects_among(common)):
            raise InputError(f"a command cannot be given {flag(objects[0])} as an object")
        settings = with_tuned(RunSettings.of(self._options))
        self.scenario, self.batch = settings.load.scenario, settings.load.max_batchsize
        self.label = text or shlex.join(as_flags(own)) or "the common flags alone"

    def trial(self, count: int) -> Trial:
        if not self._command:
            return own_trial(**self._options, count=count)
        command = self._command
        if "{output}" not in command:  # another build of rgat-bench, which takes the same flags
            files = {"user_conf": os.devnull, "audit_conf": os.devnull}
            named = {word.partition("=")[0].replace("_", "-") for word in command.split()}
            common = {name: v for name, v in self._options.items() if flag(name) not in named}
            flags = shlex.join(as_flags(common | files | {"count": count}))
            literal = f"{command} {flags}".replace("{", "{{").replace("}", "}}")
            command = f"{literal} --output {{output}}"
        return command_trial(command, self.scenario, self.batch or DEFAULT_BATCH_SIZE, count)


def _options(name: str, given: str | Mapping[str, Any], backend: object) -> dict[str, Any]:
    if not isinstance(given, str):
        return dict(given)
    common = ["--backend", backend] if given and isinstance(backend, str) else []  # for its flags
    try:
        return Parser("rgat-bench", RunSettings, "").options([*common, *shlex.split(given)])
    except (ValueError, InputError) as error:
        raise InputError(f"in --{name}: {error}") from error
