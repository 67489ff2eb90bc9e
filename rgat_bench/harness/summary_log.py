"""Reads LoadGen's summary, which is all that some published results have."""

import re
from dataclasses import dataclass
from pathlib import Path

from rgat_bench.errors import InputError, reading
from rgat_bench.harness.logs import MAX_NUMBER

SUMMARY_LOG = "mlperf_log_summary.txt"
_RESULT_LINES = {
    "Offline": "Samples per second",
    "Server": "Completed samples per second",
    "SingleStream": r"\* Early stopping [\d.]+th percentile estimate",
    "MultiStream": r"\* Early stopping [\d.]+th percentile estimate",
}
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
        lines = (line.partition(":") for line in reversed(text.splitlines()))
        summary = cls(file, text, {" ".join(name.split()): v.strip() for name, _, v in lines})
        if summary.values.get("Scenario") not in _RESULT_LINES:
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
        return self.scenario in ("Offline", "Server")

    @property
    def score(self) -> float | None:
        """Returns samples/s, or a stream's latency in ns, or None if it had too few queries."""
        names = (name for name in self.values if re.fullmatch(_RESULT_LINES[self.scenario], name))
        name = next(names, _RESULT_LINES[self.scenario] if self.is_rate else None)
        return self.number(name) if name else None

    @property
    def headline(self) -> str:
        if (score := self.score) is None:
            return "too few queries to estimate the latency"
        return f"{score:,.10g} samples/s" if self.is_rate else f"{score / 1e6:,.3f} ms"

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
