"""Describes a report's charts, and draws them with matplotlib as inline SVG."""

import io
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

from rgat_bench.records.results import as_ratio

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ("#2a7fc1", "#e08a00", "#1a9e77", "#c9579b", "#d5532b", "#7b68c8", "#56b4e9", "#888888")
_GREY, _WIDTH_INCHES, _LABEL_CHARACTERS = "#888888", 4.6, 58  # narrow enough for a phone
_STYLE = {
    "svg.fonttype": "none",  # text stays text, which the page colours for light or dark mode
    "svg.hashsalt": "rgat-bench",  # the same results give the same file
    "text.parse_math": False,
    "axes.axisbelow": True,
    "grid.color": "#88888844",
    "xtick.bottom": False,
    "ytick.left": False,
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


class Estimate(NamedTuple):
    value: float | None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Bars:
    """Draws each value as a bar, and its interval as a line through the bar's end."""

    values: dict[str, Estimate]
    unit: str
    caption: str = ""
    band: float = 0
    """Values within this of zero are shaded, as they count as no change."""

    legend = ()
    numbered_axes = "x"

    @property
    def height(self) -> float:
        return 0.75 + sum(0.16 * (2 + len(lines)) for lines in self._labels())

    def verdict(self, is_higher_better: bool) -> str:
        """Names the best value, and sets it against the runner-up."""
        ranked = sorted(
            self.values.items(), key=lambda e: e[1].value or 0, reverse=is_higher_better
        )
        (name, best), *others = ranked
        figure = f"{format_number(best.value or 0)} {self.unit}"
        if not others:
            return f"{name}: {figure}."
        second, next_best = others[0]
        slower, faster = sorted([best.value or 1, next_best.value or 1])
        doubt = " Without repeats, part of that may be noise."
        if best.interval and next_best.interval:
            starts, ends = zip(best.interval, next_best.interval, strict=True)
            overlap = max(starts) <= min(ends)
            doubt = " Their intervals overlap, so that may be noise." if overlap else ""
        gain = as_ratio(faster / slower)
        return f"{name} is the fastest, at {figure}: {gain} the speed of {second}.{doubt}"

    def _labels(self) -> Iterator[list[str]]:
        for name, (value, interval) in self.values.items():
            figures = [] if value is None else [format_number(value)]
            figures += [" to ".join(map(format_number, interval))] if interval else []
            label = f"{name}: {figures[0]}" + "".join(f" ({each})" for each in figures[1:])
            yield textwrap.wrap(label, _LABEL_CHARACTERS)

    def draw(self, axes: "Axes") -> None:
        place = 0.0  # in lines of text
        for (value, interval), lines in zip(self.values.values(), self._labels(), strict=True):
            place += len(lines) + 2
            beside = axes.get_yaxis_transform()
            axes.text(0, place - 0.7, "\n".join(lines), transform=beside, fontsize=9, va="bottom")
            if value is not None:
                axes.barh(place, value, 1.1, color=COLOURS[0])
            if interval:
                axes.plot(interval, [place] * 2, "|-", color=COLOURS[1], linewidth=2, markersize=10)
        axes.axvline(0, color=_GREY, linewidth=0.8)
        if self.band:
            axes.axvspan(-self.band, self.band, color="#88888833", linewidth=0)
        axes.set(xlabel=self.unit, yticks=[], ylim=(place + 1, 1))
        axes.use_sticky_edges = not self.band
        if not self.band:  # a few runs can give an interval so wide that it would hide the bars
            ends = [value or max(interval or [0]) for value, interval in self.values.values()]
            axes.set_xlim(0, min(axes.get_xlim()[1], 2 * max(ends)))
        axes.locator_params(axis="x", nbins=5)
        axes.grid(axis="x")


@dataclass(frozen=True)
class Lines:
    """Plots each series over `steps`, which are evenly spaced. A series may skip steps."""

    steps: list[str]
    series: dict[str, dict[str, float]]
    x_label: str
    y_label: str
    caption: str = ""

    height = 2.8
    numbered_axes = "y"

    @property
    def legend(self) -> list[str]:
        return list(self.series)

    def draw(self, axes: "Axes") -> None:
        axes.axhline(0, color=_GREY, linewidth=0.8, clip_on=False)
        for points, colour in zip(self.series.values(), cycle(COLOURS)):
            known = {x: points[step] for x, step in enumerate(self.steps) if step in points}
            axes.plot(list(known), list(known.values()), "o-", color=colour, clip_on=False)
        axes.set_xticks(range(len(self.steps)), self.steps)
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        axes.set(xlim=(-0.5, len(self.steps) - 0.5), ylim=(0, None))
        axes.grid(axis="y")


@dataclass(frozen=True)
class LoadChart:
    series: dict[str, list[tuple[float, float, float]]]
    """Each point is a rate, with the median and the 99th percentile latency in ms."""
    bound: float

    height = 3.2
    numbered_axes = "xy"
    caption = "A solid line is the 99th percentile, and a dashed one the median."

    @property
    def legend(self) -> list[str]:
        return list(self.series)

    def draw(self, axes: "Axes") -> None:
        for points, colour in zip(self.series.values(), cycle(COLOURS)):
            rates, medians, tails = zip(*points, strict=True)
            axes.plot(rates, tails, "o-", color=colour, markersize=4)
            axes.plot(rates, medians, ".--", color=colour, linewidth=1)
        axes.axhline(self.bound, color=_GREY, linestyle=":")
        place = axes.get_yaxis_transform()
        axes.text(0.01, self.bound, f"bound, {self.bound:g} ms", transform=place, va="bottom")
        axes.set(xlabel="samples/s offered", ylabel="latency, ms", yscale="log", xlim=(0, None))
        axes.set_ylim(top=max(axes.get_ylim()[1], 1.6 * self.bound))
        axes.locator_params(axis="y", subs=(1, 3))
        axes.minorticks_off()
        axes.grid(axis="y")


Chart = Bars | Lines | LoadChart


def as_svg(chart: Chart) -> str:
    """Draws the chart without a legend. The page adds one in HTML, where long names can wrap."""
    from matplotlib import style  # slow to import
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]):  # "default" overrides the user's matplotlibrc
        figure = Figure(figsize=(_WIDTH_INCHES, chart.height), layout="constrained")
        chart.draw(axes := figure.subplots())
        axes.set_frame_on(False)
        for axis in (getattr(axes, f"{name}axis") for name in chart.numbered_axes):
            axis.set_major_formatter(lambda value, _: format_number(value))
        figure.savefig(svg := io.StringIO(), format="svg", transparent=True, metadata=_NO_METADATA)
    _, tag, rest = svg.getvalue().partition("<svg")  # HTML takes no XML prologue
    return tag + rest
