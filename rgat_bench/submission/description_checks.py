"""Checks the system description and the measurement files against MLPerf's rules."""

import re
from glob import escape
from pathlib import Path
from typing import Any

from rgat_bench.runtime.folders import read_fields
from rgat_bench.submission import system
from rgat_bench.submission.measurements import MEASUREMENT_FIELDS
from rgat_bench.submission.rounds import Rule
from rgat_bench.submission.scope import RESTORE_REMEDY, Scope

_SYSTEM_JSON_REMEDY = "give it with --system-json"
_NETWORK_FIELDS = (
    *("network_type", "network_media", "network_rate", "network_protocol", "network_topology"),
    *("nic_loadgen", "number_nic_loadgen", "net_software_stack_loadgen", "number_connections"),
    *("nic_sut", "number_nic_sut", "net_software_stack_sut"),
)
_ECC = re.compile(r"\b(no[n ]-?|without )?ECC\b", re.IGNORECASE)


def check_system(scope: Scope) -> None:
    result = scope.result
    require = scope.findings.require
    file = scope.result.system_file
    with scope.findings.reading(file, "write it again"):
        fields = _read(scope, file)
        filled = {name for name, value in fields.items() if value or name in system.MAY_BE_EMPTY}
        lacking = ", ".join(name for name in system.FIELDS if name not in filled)
        require(file, not lacking, f"has no value for {lacking}", _SYSTEM_JSON_REMEDY)
        submitter = result.submitter.resolve().name if result.submitter else None
        for problem, rule in system.field_problems(fields, submitter, result.division, scope.round):
            require(file, False, problem, "correct it", rule)
        if unknown := [name for name in system.FIELDS if fields.get(name) == system.UNKNOWN]:
            scope.findings.add(
                file, None, f"{', '.join(unknown)}: not detected; {_SYSTEM_JSON_REMEDY}"
            )
        _check_network_fields(scope, file, fields)
        if not scope.is_open:
            _check_ecc(scope, file, fields)


def check_measurements(scope: Scope) -> None:
    require = scope.findings.require
    folder = scope.result.beside(scope.round.measurements)
    for file in (folder / "user.conf", folder / "README.md"):
        require(file, file.is_file() and file.stat().st_size, "is missing or empty", RESTORE_REMEDY)
    pattern = scope.round.measurements_file.format(system=escape(scope.result.system))
    file = min(folder.glob(pattern), default=folder / pattern)
    with scope.findings.reading(file, "write it again"):
        fields = _read(scope, file)
        lacking = ", ".join(name for name in MEASUREMENT_FIELDS if not fields.get(name))
        require(file, not lacking, f"has no value for {lacking}", "fill that in")


def _read(scope: Scope, file: Path) -> dict[str, Any]:
    scope.require_no_bom(file)
    return read_fields(file, lambda repeat: scope.findings.add(file, None, repeat))


def _check_network_fields(scope: Scope, file: Path, fields: dict[str, Any]) -> None:
    stated = fields.get("is_network")
    # The rewritten checker asks for these even where is_network is "false".
    if str(stated).lower() == "true" or (stated and not scope.round.has_first_checker):
        lacking = ", ".join(name for name in _NETWORK_FIELDS if name not in fields)
        remedy = "add those, or leave is_network out"
        scope.findings.require(file, not lacking, f"has is_network but no {lacking}", remedy)


def _check_ecc(scope: Scope, file: Path, fields: dict[str, Any]) -> None:
    """Checks for ECC. MLPerf has no field for it, so another harness's notes are searched."""
    notes = " ".join(str(fields.get(name)) for name in ("host_memory_configuration", "hw_notes"))
    if system.HOST_ECC not in fields and (mentions := _ECC.findall(notes)):
        fields = fields | {system.HOST_ECC: "no" if any(mentions) else "yes"}
    for name in (system.HOST_ECC, *(fields.keys() & {system.ACCELERATOR_ECC})):
        memory = "the host's" if name == system.HOST_ECC else "the accelerators'"
        if (stated := str(fields.get(name)).lower()) == "yes":
            scope.findings.add(file, True, f"{memory} memory has ECC")
        elif stated == "no":
            problem = f"{memory} memory has no ECC"
            scope.findings.require(file, False, problem, system.ECC_REMEDY, Rule.OURS)
        else:
            problem = f"does not say whether {memory} memory has the ECC that MLPerf requires"
            scope.findings.add(file, None, f'{problem}; state "{name}" with --system-json')
