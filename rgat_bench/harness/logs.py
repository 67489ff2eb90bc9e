"""Reads LoadGen's detail log."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rgat_bench.errors import InputError, reading
from rgat_bench.harness.result import Mode, Performance

DETAIL_LOG = "mlperf_log_detail.txt"
PREFIX = ":::MLLOG "
MAX_NUMBER = 2**64
"""LoadGen logs nothing larger."""
_MODES: dict[str, Mode] = {"AccuracyOnly": "accuracy", "FindPeakPerformance": "find-peak"}
_LATENCY_KEY = re.compile(
    r"result_([a-z]+|\d+\.?\d*)_(?:percentile_)?(query_|per_query_)?latency_ns"
)
_PEAK = re.compile(r"Found peak performance field: (\d+(?:\.\d+)?)")
_CONDITIONS = {
    "result_perf_constraints_met": "The latency was above its bound.",
    "result_min_duration_met": "The run was shorter than the minimum duration.",
    "result_min_queries_met": "The run had fewer queries than the minimum.",
    "early_stopping_met": "The run had too few queries to show that its latency holds.",
}
_NO_REASON = "LoadGen marked the run INVALID, and its log does not say why."
_METRICS = {
    "Offline": ("throughput", "result_samples_per_second"),
    "Server": ("throughput", "result_completed_samples_per_sec"),
    "SingleStream": ("latency", "early_stopping_latency_ss"),
    "MultiStream": ("latency", "early_stopping_latency_ms"),
}


@dataclass(frozen=True)
class DetailLog:
    values: dict[str, Any]
    """Each key maps to the last value logged under it."""
    errors: list[str]
    peak: float | None = None
    """A search for Server's peak found this rate."""
    file: Path = field(default=Path(DETAIL_LOG), compare=False)

    @classmethod
    def read(cls, file: Path) -> "DetailLog":
        with reading(file, "LoadGen's detail log"):
            lines = file.read_text(encoding="utf-8-sig").splitlines()
            entries = [
                json.loads(line.removeprefix(PREFIX), strict=False)
                for line in lines
                if line.startswith(PREFIX)
            ]
            errors = [str(entry["value"]) for entry in entries if entry["metadata"]["is_error"]]
            values = {str(entry["key"]): entry["value"] for entry in entries}
            if "effective_schedule_rng_seed" not in values:
                raise ValueError("it ends before the test's settings")
            found = (_PEAK.search(str(entry["value"])) for entry in entries)
            return cls(values, errors, next((float(m[1]) for m in found if m), None), file)

    def __getitem__(self, key: str) -> Any:
        if key not in self.values:
            raise InputError(f"{self.file} is incomplete: it has no {key!r}")
        return self.values[key]

    def number(self, key: str) -> float:
        if not (isinstance(value := self[key], int | float) and abs(value) <= MAX_NUMBER):
            raise InputError(f"{self.file} is damaged: its {key!r} is not a number in range")
        return value

    @property
    def mode(self) -> Mode:
        return _MODES.get(str(self["effective_test_mode"]), "performance")

    @property
    def effective_settings(self) -> dict[str, Any]:
        prefix = "effective_"
        return {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}

    @property
    def latencies(self) -> dict[str, float]:
        """Maps "min", "mean", "max" and percentiles such as "99.9" to query latency in seconds."""
        found = {}
        for key in self.values:
            if match := _LATENCY_KEY.fullmatch(key):
                name = match[1] if match[1].isalpha() else f"{float(match[1]):g}"
                # MultiStream logs its samples' latencies too.
                if match[2] or name not in found:
                    found[name] = self.number(key) / 1e9
        return found

    @property
    def ended_early(self) -> bool:
        return self.values.get("result_min_duration_met") is False

    def invalid_reasons(self) -> list[str]:
        """Lists why the run is INVALID. The list is empty for a VALID run."""
        reasons = list(dict.fromkeys(self.errors))
        if self.values.get("result_validity", "VALID") != "VALID":
            stated = " ".join(str(self.values.get("result_invalid_reason", "")).split())
            unmet = [text for key, text in _CONDITIONS.items() if self.values.get(key) is False]
            reasons += [stated] if stated else unmet or [_NO_REASON]
        return reasons

    def performance(self) -> Performance:
        with reading(self.file, "the detail log of a finished performance run"):
            kind, key = _METRICS[self["effective_scenario"]]
            latencies = self.latencies
            if kind == "throughput":
                rate = self.peak or self.number(key)
                return Performance(samples_per_second=rate, latencies=latencies)
            return Performance(
                samples_per_second=self.number("effective_samples_per_query") / latencies["mean"],
                latencies=latencies,
                percentile=round(100 * self.number("effective_target_latency_percentile"), 3),
                percentile_latency=self.number(key) / 1e9 if self.values.get(key) else None,
            )
