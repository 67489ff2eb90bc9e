"""Applies MLPerf's rules to a whole result, and to the tree around it."""

import os
from collections.abc import Iterator
from pathlib import Path

from rgat_bench.records.results import Check
from rgat_bench.runtime.folders import MODEL, MODEL_MAPPING, ResultFolder, model_mapping
from rgat_bench.submission.accuracy_checks import check_accuracy
from rgat_bench.submission.audit_checks import check_test01
from rgat_bench.submission.description_checks import check_measurements, check_system
from rgat_bench.submission.rounds import CURRENT, Round, Rule
from rgat_bench.submission.run_checks import check_own_record, check_performance
from rgat_bench.submission.scope import Findings, Scope

_DIVISIONS = ("closed", "open", "network")
_MAX_FILE_BYTES = 50 << 20
_MAX_NAMES_SHOWN = 3
_LICENCES = ("licen", "copying")
_DEPENDENCIES = ("requirements", "pyproject.toml", "setup.py", "environment", "dockerfile")


def check_result(
    result: ResultFolder, mlperf_round: Round, base: Path, is_rehearsal: bool = False
) -> list[Check]:
    """Returns the findings, each named by its file's path relative to `base`."""
    scope = Scope(result, mlperf_round, Findings(base), is_rehearsal)
    if mlperf_round != CURRENT:
        rounds = f"checked as {mlperf_round.name}; the current round is {CURRENT.name}"
        scope.findings.add(result.root, None, rounds)
    plain = check_performance(scope, result.performance) if result.performance else None
    if result.accuracy:
        check_accuracy(scope, result.accuracy)
    check_own_record(scope, result.performance or result.root)
    if result.performance and result.accuracy:
        check_test01(scope, plain)
    if result.submitter or result.system_file.exists():
        check_system(scope)
    if result.submitter:
        check_measurements(scope)
        check_tree(scope, result.submitter)
    return scope.findings.checks


def check_tree(scope: Scope, submitter: Path) -> None:
    division = scope.result.division
    problem = f"lies in a folder named {division}"
    remedy = f"use {' or '.join(_DIVISIONS)}"
    scope.findings.require(submitter, division in _DIVISIONS, problem, remedy)
    _check_model_name(scope, submitter)
    _check_source(scope, submitter / scope.round.source)
    if not scope.is_open:
        _check_documents(scope, submitter)
    faults: dict[str, list[str]] = {}
    for fault, path in (*_uncommittable_files(submitter), *_stray_files(scope, submitter)):
        faults.setdefault(fault, []).append(os.path.relpath(path, submitter))
    for fault, names in faults.items():
        more = f" and {len(names) - _MAX_NAMES_SHOWN:,} more" if names[_MAX_NAMES_SHOWN:] else ""
        problem = f"has {fault}: {', '.join(sorted(names)[:_MAX_NAMES_SHOWN])}{more}"
        scope.findings.require(submitter, False, problem, "remove those", scope.round.dropped())


def _check_model_name(scope: Scope, submitter: Path) -> None:
    findings = scope.findings
    file = submitter / MODEL_MAPPING
    folder = scope.result.root.resolve().parent
    name = scope.result.place.parent.name
    mapping = {}
    if scope.is_open and file.exists():  # only the open division may map names
        with findings.reading(file, "write it again"):
            scope.require_no_bom(file)
            mapping = model_mapping(submitter)
    if name != MODEL:
        remedy = f"name it {MODEL}" + f", or map it in {MODEL_MAPPING}" * scope.is_open
        problem = "is not the name of an MLPerf model"
        if findings.require(folder, mapping.get(name) == MODEL, problem, remedy):
            findings.add(folder, None, f"is checked as {MODEL}, as {MODEL_MAPPING} says")


def _check_source(scope: Scope, source: Path) -> None:
    findings = scope.findings
    remedy = "put the implementation there"
    if not findings.require(source, source.exists(), "is missing", remedy):
        return
    if scope.round.needs_source_per_model:
        of_model = source / scope.result.place.parent.name
        findings.require(of_model, of_model.exists(), "is missing", remedy)
    names = [file.name.lower() for file in source.rglob("*") if file.is_file()]
    if findings.require(source, names, "is empty", remedy, scope.round.dropped(Rule.OURS)):
        for what, starts in (("licence", _LICENCES), ("list of dependencies", _DEPENDENCIES)):
            if not any(name.startswith(starts) for name in names):
                findings.add(source, None, f"has no {what}, which a reviewer will look for")


def _check_documents(scope: Scope, submitter: Path) -> None:
    findings = scope.findings
    folder = submitter / "documentation"
    has_calibration = any((place / "calibration.md").exists() for place in (submitter, folder))
    if scope.round.needs_calibration:
        remedy = "describe the quantisation there, or say that there is none"
        findings.require(folder / "calibration.md", has_calibration, "is missing", remedy)
    names = [file.name.lower() for place in (submitter, folder) for file in place.glob("*.*")]
    topics = ["bandwidth", "architecture"]
    if not scope.round.needs_calibration:
        topics.insert(0, "calibration")
    if lacking := [topic for topic in topics if not any(topic in name for name in names)]:
        problem = f"has no document on {' or '.join(lacking)}, which MLPerf's rules ask for"
        findings.add(folder, None, problem)


def _uncommittable_files(submitter: Path) -> Iterator[tuple[str, Path]]:
    """Yields what cannot go into MLCommons' git repository."""
    for folder, folders, files in os.walk(submitter):
        if not (folders or files):
            yield "empty folders", Path(folder)
        for path in (Path(folder, name) for name in folders + files):
            if path.name.startswith(".") or path.name == "__pycache__":
                yield "hidden files or caches", path
            elif " " in path.name:
                yield "names with spaces", path
            elif not path.exists():
                yield "broken links", path
            elif path.stat().st_size > _MAX_FILE_BYTES:
                yield "files over 50 MB", path


def _stray_files(scope: Scope, submitter: Path) -> Iterator[tuple[str, Path]]:
    if scope.result.division in _DIVISIONS:
        for file in filter(Path.is_file, submitter.resolve().parent.glob("*")):
            yield "files beside it", file
    if not scope.round.needs_results_of_all:
        return
    systems = {file.stem: file for file in submitter.glob("systems/*.json")}
    systems |= {each.name: each for each in submitter.glob("measurements/*") if each.is_dir()}
    for name, path in systems.items():
        if not (submitter / "results" / name).is_dir():
            yield "systems without results", path
