"""Defines a report's parts, and renders them as HTML and Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from jinja2 import Environment, PackageLoader

from rgat_bench.analysis.reporting.charts import COLOURS, Chart, as_svg

_TITLE = "Performance report"
_DEMO = "DEMO: figures from the small generated graph and model say nothing about IGBH."


@dataclass(frozen=True)
class Section:
    title: str
    header: list[str]
    rows: list[list[str]]
    chart: Chart | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, title: str, rows: list[dict[str, str]], chart: Chart | None = None, *notes: str
    ) -> "Section":
        """Leaves out the empty columns."""
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        return cls(title, header, [[row[name] for name in header] for row in rows], chart, [*notes])


class Finding(NamedTuple):
    """Holds all that a report says of the runs, or of one job's folder."""

    verdicts: list[str]
    chart: Chart | None
    sections: list[Section]
    dates: list[str]
    machines: list[str]
    is_demo: bool = False
    cautions: Sequence[str] = ()
    """A reader must know these before the verdicts."""


def machine_of(system: dict[str, str]) -> list[str]:
    if "cpu" not in system:
        return []
    return [f"{system.get('gpu', system['cpu'])}, {system.get('cores', '?')} cores"]


def date_of(time: int | None) -> list[str]:
    return [date.fromtimestamp(time).isoformat()] if time else []


def as_html(findings: Sequence[Finding]) -> str:
    """The first screen has every verdict and the first chart. The others head their sections."""
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    templates.filters["svg"] = as_svg
    return templates.get_template("page.html.jinja").render(
        title=_TITLE,
        findings=findings,
        context=_context(findings),
        cautions=_cautions(findings),
        headline=next((finding.chart for finding in findings if finding.chart), None),
        colours=COLOURS,
    )


def as_markdown(findings: Sequence[Finding]) -> str:
    verdicts = (f"- {_literal(text)}" for finding in findings for text in finding.verdicts)
    opening = map(_literal, [_context(findings), *_cautions(findings)])
    blocks = [f"# {_TITLE}", *opening, "\n".join(verdicts)]
    for section in (section for finding in findings for section in finding.sections):
        header, *rows = ([*map(_literal, row)] for row in [section.header, *section.rows])
        table = (f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
        blocks += [f"## {_literal(section.title)}", "\n".join(table), *map(_literal, section.notes)]
    return "\n\n".join(blocks) + "\n"


def _cautions(findings: Sequence[Finding]) -> list[str]:
    return list(dict.fromkeys(caution for finding in findings for caution in finding.cautions))


def _context(findings: Sequence[Finding]) -> str:
    days = {day for finding in findings for day in finding.dates or [""]}
    dates = sorted(days - {""})
    gaps = " Some dates are not recorded." if dates and "" in days else ""
    machines = dict.fromkeys(name for finding in findings for name in finding.machines if name)
    when = " to ".join(dict.fromkeys([*dates[:1], *dates[-1:]])) or "an unrecorded date"
    where = "; ".join(machines) or "an unrecorded machine"
    measured = f"Measured {'from' if dates[1:] else 'on'} {when}, on {where}.{gaps}"
    return f"{_DEMO} {measured}" if any(finding.is_demo for finding in findings) else measured


def _literal(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$]", r"\\\g<0>", " ".join(text.split()))
