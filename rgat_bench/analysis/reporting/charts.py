"""Describes a report's charts, and draws its line charts as inline SVG."""

import io
from dataclasses import dataclass
from itertools import cycle

COLOURS = ("#2a7fc1", "#e08a00", "#1a9e77", "#c9579b", "#d5532b", "#7b68c8", "#56b4e9", "#888888")

_STYLE = {
    "svg.fonttype": "none",  # text stays text, which the page colours for light or dark mode
    "svg.hashsalt": "rgat-bench",  # the same results give the same file
    "text.parse_math": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#88888844",
    "xtick.bottom": False,
    "ytick.left": False,
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


@dataclass(frozen=True)
class Bars:
    values: dict[str, float]
    unit: str


@dataclass(frozen=True)
class Lines:
    """Plots each series over `steps`, which are evenly spaced. A series may skip steps."""

    steps: list[str]
    series: dict[str, dict[str, float]]
    x_label: str
    y_label: str


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def line_chart_svg(chart: Lines) -> str:
    """Draws the chart without a legend. The page adds one in HTML, where long names can wrap."""
    from matplotlib import style  # slow to import
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]):  # "default" overrides the user's matplotlibrc
        figure = Figure(figsize=(7.2, 3), layout="constrained")
        axes = figure.subplots()
        axes.axhline(0, color="#888888", linewidth=0.8, clip_on=False)
        for points, colour in zip(chart.series.values(), cycle(COLOURS)):
            known = {x: points[step] for x, step in enumerate(chart.steps) if step in points}
            axes.plot(list(known), list(known.values()), "o-", color=colour, clip_on=False)
        axes.set_xticks(range(len(chart.steps)), chart.steps)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label, frame_on=False)
        axes.set(xlim=(-0.5, len(chart.steps) - 0.5), ylim=(0, None))
        axes.yaxis.set_major_formatter(lambda value, _: format_number(value))
        svg = io.StringIO()
        figure.savefig(svg, format="svg", transparent=True, metadata=_NO_METADATA)
    _, tag, rest = svg.getvalue().partition("<svg")  # HTML takes no XML prologue
    return tag + rest
