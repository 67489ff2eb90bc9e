"""A report's content, and its HTML and Markdown."""

import math
import re
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader


@dataclass(frozen=True)
class Bars:
    values: dict[str, float]
    unit: str


@dataclass(frozen=True)
class Lines:
    """Over evenly spaced steps."""

    steps: list[str]
    series: dict[str, dict[str, float]]
    x_label: str
    y_label: str

    @property
    def ticks(self) -> list[float]:
        """Round values from zero to above the largest."""
        largest = max(value for points in self.series.values() for value in points.values()) or 1
        power = 10 ** math.floor(math.log10(largest / 5))
        step = next(power * n for n in (1, 2, 5, 10) if 5 * power * n >= largest)
        return [step * i for i in range(math.ceil(largest / step) + 1)]


@dataclass(frozen=True)
class Section:
    title: str
    header: list[str]
    rows: list[list[str]]
    bars: Bars | None = None
    lines: Lines | None = None
    notes: list[str] = field(default_factory=list)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def as_html(sections: list[Section]) -> str:
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    templates.filters["figure"] = figure
    return templates.get_template("page.html.jinja").render(sections=sections)


def as_markdown(sections: list[Section]) -> str:
    blocks = ["# R-GAT report"]
    for section in sections:
        header, *rows = ([*map(_literal, row)] for row in [section.header, *section.rows])
        table = (f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
        blocks += [f"## {_literal(section.title)}", "\n".join(table), *map(_literal, section.notes)]
    return "\n\n".join(blocks) + "\n"


def _literal(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$]", r"\\\g<0>", " ".join(text.split()))
