"""Reads LoadGen's summary, which is all that some published results have."""

import re
from dataclasses import dataclass
from pathlib import Path

from rgat_bench.errors import InputError, reading
from rgat_bench.harness.logs import MAX_NUMBER

SUMMARY_LOG = "mlperf_log_summary.txt"
_RATE_LINES = {"Offline": "Samples per second", "Server": "Completed samples per second"}
_STREAMS = "SingleStream", "MultiStream"
_ESTIMATE_LINE = re.compile(r"\* Early stopping (\d+\.?\d*)th percentile estimate")
_LATENCY_LINE = re.compile(r"(Min|Max|Mean|\d+\.?\d*)(?: percentile)? latency \(ns\)")


@dataclass(frozen=True)
class SummaryLog:
    """Holds a performance run's summary. An accuracy run's summary has no results."""

    file: Path
    text: str
    values: dict[str, str]
    """Each name maps to the value on its first `name : value` line."""

    @classmethod
    def read(cls, folder: Path) -> "SummaryLog":
        with reading(file := folder / SUMMARY_LOG, "UTF-8 text"):
            text = file.read_text(encoding="utf-8-sig")
        values: dict[str, str] = {}
        for name, _, value in (line.partition(":") for line in text.splitlines()):
            values.setdefault(" ".join(name.split()), value.strip())
        summary = cls(file, text, values)
        if values.get("Scenario") not in (*_RATE_LINES, *_STREAMS):
            raise InputError(f"{file} is not the summary of a finished performance run")
        return summary

    def number(self, name: str) -> float:
        """Parses a value. Integers stay exact, because a float cannot hold a 64-bit seed."""
        if name not in self.values:
            raise InputError(f"{self.file} is incomplete: it has no {name!r} line")
        with reading(self.file, "LoadGen's summary"):
            text = self.values[name]
            value = int(text) if text.isdigit() else float(text)
        if not abs(value) <= MAX_NUMBER:  # NaN fails too
            raise InputError(f"{self.file} is damaged: its {name!r} is not a number in range")
        return value

    @property
    def scenario(self) -> str:
        return self.values["Scenario"]

    @property
    def is_valid(self) -> bool:
        return self.values.get("Result is") == "VALID"

    @property
    def is_rate(self) -> bool:
        return self.scenario in _RATE_LINES

    @property
    def _estimate(self) -> re.Match[str] | None:
        """The first is the result. SingleStream's second is only for inferring MultiStream's."""
        return next(filter(None, map(_ESTIMATE_LINE.fullmatch, self.values)), None)

    @property
    def score_name(self) -> str:
        if self.is_rate:
            return "throughput"
        return f"{float(self._estimate[1]):g}th percentile latency" if self._estimate else "latency"

    @property
    def score(self) -> float | None:
        """Returns samples/s, or a stream's latency in ns, or None if it had too few queries."""
        if self.is_rate:
            return self.number(_RATE_LINES[self.scenario])
        return self.number(self._estimate[0]) if self._estimate else None

    def with_unit(self, score: float) -> str:
        return f"{score:,.10g} samples/s" if self.is_rate else f"{score / 1e6:,.3f} ms"

    @property
    def headline(self) -> str:
        if (score := self.score) is None:
            return "too few queries to estimate the latency"
        return self.with_unit(score) + ("" if self.is_rate else f" of {self.score_name}")

    @property
    def latencies(self) -> dict[str, float]:
        """Returns latencies in seconds, under the same names as `DetailLog.latencies`."""
        found = filter(None, map(_LATENCY_LINE.fullmatch, self.values))
        return {
            m[1].lower() if m[1].isalpha() else f"{float(m[1]):g}": self.number(m[0]) / 1e9
            for m in found
        }

    @property
    def settings(self) -> dict[str, str]:
        """Returns LoadGen's "Test Parameters Used" section."""
        names = [name for name in self.values if re.fullmatch(r"[a-z_]+( \([nm]s\))?", name)]
        return {name: self.values[name] for name in sorted(names) if self.values[name]}
