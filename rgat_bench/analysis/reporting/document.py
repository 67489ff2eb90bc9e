"""Defines a report's sections, and renders them as HTML and Markdown."""

import re
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader

from rgat_bench.analysis.reporting.charts import COLOURS, Bars, Lines, format_number, line_chart_svg


@dataclass(frozen=True)
class Section:
    title: str
    header: list[str]
    rows: list[list[str]]
    bars: Bars | None = None
    lines: Lines | None = None
    notes: list[str] = field(default_factory=list)


def as_html(sections: list[Section]) -> str:
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    templates.filters.update(number=format_number, svg=line_chart_svg)
    return templates.get_template("page.html.jinja").render(sections=sections, colours=COLOURS)


def as_markdown(sections: list[Section]) -> str:
    blocks = ["# R-GAT report"]
    for section in sections:
        header, *rows = ([*map(_literal, row)] for row in [section.header, *section.rows])
        table = (f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
        blocks += [f"## {_literal(section.title)}", "\n".join(table), *map(_literal, section.notes)]
    return "\n\n".join(blocks) + "\n"


def _literal(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$]", r"\\\g<0>", " ".join(text.split()))
