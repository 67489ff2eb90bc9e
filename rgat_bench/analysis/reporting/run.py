"""Reads what a report needs of one run, whether it is ours or another harness's."""

import filecmp
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rgat_bench.analysis.reporting.document import date_of, machine_of
from rgat_bench.harness.accuracy_log import ACCURACY_TEXT, StatedScore
from rgat_bench.harness.logs import DETAIL_LOG, DetailLog
from rgat_bench.harness.official import SAMPLES
from rgat_bench.harness.summary_log import SUMMARY_LOG, SummaryLog
from rgat_bench.options.settings import as_typed
from rgat_bench.records.results import as_percentages, shares_of
from rgat_bench.runtime.folders import PERFORMANCE, ResultFolder, read_fields
from rgat_bench.runtime.result import RunResult, cautions_about, own_result
from rgat_bench.runtime.settings import RunSettings

# These say where things were, or what other rows show, and not how the run was made.
_PLACES = "output user_conf audit_conf prepared tuned model_path debug trace accuracy"
_INCIDENTAL = {*_PLACES.split(), "storage", "network_cards", "network_links", "platform"}
_CALIBRATED = {"target_qps", "samples_per_query", "target_latency (ns)"}
_DATE = re.compile(r'"key": "test_datetime", "value": "([\d-]{10})')


@dataclass(frozen=True)
class Run:
    summary: SummaryLog | None
    score: StatedScore | None
    own: RunResult | None
    system: dict[str, object]
    division: str | None
    dates: list[str]
    peak: float | None
    """A search for Server's peak found this rate, which the summary does not have."""
    other_scores: str = ""
    """Has the scores of a run whose responses were outputs, and not classes."""

    @classmethod
    def read(cls, result: ResultFolder) -> "Run":
        """Reads a result, which may lack its performance run or its accuracy run."""
        performance, accuracy = (
            folder if folder and folder.exists() else None
            for folder in (result.performance, result.accuracy)
        )
        summary = SummaryLog.read(performance) if performance else None
        own = own_result(performance or accuracy) or own_result(_full_logs_of(result))
        scored = own_result(accuracy)
        others = str(scored.accuracy_results or "") if scored and scored.logged_outputs else ""
        return cls(
            summary,
            StatedScore.read(accuracy / ACCURACY_TEXT) if accuracy and not others else None,
            own,
            read_fields(result.system_file) if result.system_file.exists() else {},
            result.division,
            date_of(own.time) if own else _logged_date(performance or accuracy),
            _peak(own, performance) if summary and summary.scenario == "Server" else None,
            others,
        )

    @property
    def is_valid(self) -> bool:
        return bool(self.summary and self.summary.is_valid and (not self.own or self.own.valid))

    @property
    def is_client_limited(self) -> bool:
        return bool(self.own and self.own.client_limit)

    @property
    def figure(self) -> float:
        """Returns the result in `unit`, or 0 if the run cannot be ranked."""
        if not (self.summary and self.is_valid) or self.is_client_limited:
            return 0
        return self.peak or (self.summary.score or 0) / (1 if self.summary.is_rate else 1e6)

    @property
    def unit(self) -> str:
        assert self.summary
        return "samples/s" if self.summary.is_rate else f"ms of {self.summary.score_name}"

    @property
    def machine(self) -> str:
        return str(
            self.system.get("system_name")
            or "".join(machine_of(self.own.system if self.own else {}))
        )

    @property
    def backend(self) -> str:
        if own := self.own:
            return f"{own.runtime} on {own.args['device']}, {own.args['dtype']}"
        return str(self.system.get("framework", ""))

    @property
    def dataset(self) -> str:
        if own := self.own:
            generated = " (generated)" if own.is_generated else ""
            name = "the demo" if own.demo else own.args["dataset"] or f"store {own.args['store']}"
            if own.graph and own.graph.is_users:
                name = f"your own, {own.graph}"
            return f"{own.replayed or name}{generated}, {own.sample_count:,} samples"
        if not self.score:
            return "not recorded"
        return "IGBH-full" if self._is_official else f"{self.score.total:,} samples"

    def did_the_work_of(self, other: "Run") -> bool:
        if self.own and other.own:
            return not self.own.differs_in(other.own)
        return self._is_official and other._is_official

    def is_comparable_with(self, other: "Run") -> bool:
        assert self.summary and other.summary  # noqa: PT018
        loads = [_load_of(each) for each in (self.summary, other.summary)]
        # Any other Server run only serves the rate that it was offered.
        shows_speed = self.summary.scenario != "Server" or bool(self.peak and other.peak)
        return shows_speed and loads[0] == loads[1] and self.did_the_work_of(other)

    def headline(self) -> str:
        assert self.summary
        text = self.summary.headline
        if self.peak:
            text = f"a peak of {self.peak:,.1f} samples/s"
        elif self.summary.scenario == "Server":
            text = f"an offered {text} (not its capacity)"
        if (bound := _bound(self.summary)) and (tail := self.summary.latencies.get("99")):
            text += f", with p99 {1e3 * tail:,.2f} ms against a bound of {bound:g} ms"
        return f"{text}, limited by our client" if self.is_client_limited else text

    def cautions(self) -> list[str]:
        if not self.own:
            return []
        reasons = "; ".join(self.own.departures)
        unsubmittable = [f"It cannot be submitted: {reasons}."] if reasons else []
        return cautions_about([self.own]) + unsubmittable

    def accuracy(self) -> str:
        if not (score := self.score):
            return self.other_scores
        partial = ", a PARTIAL score" if score.is_partial else ""
        return f"{score.percent:.3f}% ({score.good:,} of {score.total:,}){partial}"

    def overview(self) -> Iterator[tuple[str, str]]:
        own = self.own
        yield "System", self.machine
        yield "Dataset", self.dataset
        yield "Model", str(own.model or "") if own else ""
        yield "Plan", f"whole graph, since {own.plan_reason}" if own and own.plan_reason else ""
        fallback = f", because {own.fallback_reason}" if own and own.fallback_reason else ""
        yield "Backend", self.backend + fallback
        if summary := self.summary:
            yield "Scenario", summary.scenario
            yield "Result", self.headline()
            yield "Validity", "VALID" if self.is_valid else "INVALID"
        yield "Accuracy", self.accuracy()
        if not own:
            return
        yield "Reasons", " ".join(own.invalid_reasons)
        yield "Share of its ceilings", as_percentages(own.ceiling_shares())
        if own.work:
            yield "A sample needed", f"{own.work}. {own.work.caution or ''}".rstrip()
        yield "Peak memory", f"{own.peak_memory_bytes / 1e9:.2f} GB"
        if own.peak_gpu_memory_bytes:
            yield "Peak GPU memory", f"{own.peak_gpu_memory_bytes / 1e9:.2f} GB"
        yield "Not submittable", "; ".join(own.departures)

    def stages(self, on_gpu: bool = False) -> dict[str, str]:
        if not self.own:
            return {}
        spent = self.own.gpu_stage_seconds if on_gpu else self.own.stage_seconds
        return {
            name: f"{share:.0%} ({spent[name]:,.2f} s)" for name, share in shares_of(spent).items()
        }

    def settings(self) -> dict[str, str]:
        """Leaves out LoadGen's settings for our own runs, whose flags and calibration made them."""
        if not (own := self.own):
            found = self.summary.settings if self.summary else {}
            return {name: value for name, value in found.items() if name not in _CALIBRATED}
        recorded = own.args | own.system | own.backend | {"audit": own.audit}
        recorded["min_duration (ms)"] = (
            own.loadgen.get("min_duration_ms") if own.performance else None
        )
        return {
            name: "" if value is None else as_typed(value)
            for name, value in recorded.items()
            if name not in _INCIDENTAL and (value is not None or name != "min_duration (ms)")
        }

    def chosen(self) -> dict[str, str]:
        """Lists the settings that are not defaults."""
        defaults = {name: as_typed(field.default) for name, field in RunSettings.options().items()}
        return {
            name: value for name, value in self.settings().items() if value != defaults.get(name)
        }

    @property
    def _is_official(self) -> bool:
        """MLPerf's closed division fixes the graph, the model and the fan-outs."""
        if self.own:
            return not self.own.not_submittable
        return bool(self.score and self.score.total == SAMPLES and self.division != "open")


def _bound(summary: SummaryLog) -> float | None:
    """Returns Server's latency bound in ms."""
    return summary.number("target_latency (ns)") / 1e6 if summary.scenario == "Server" else None


def _full_logs_of(result: ResultFolder) -> Path | None:
    """Finds the run that `submit` kept beside its tree, which knows the backend and the stages."""
    if not (result.submitter and result.performance):
        return None
    kept = result.submitter.resolve().parent.parent / "runs" / result.system / PERFORMANCE
    ours = kept / SUMMARY_LOG
    theirs = result.performance / SUMMARY_LOG
    return kept if ours.exists() and theirs.exists() and filecmp.cmp(ours, theirs, False) else None


def _load_of(summary: SummaryLog) -> tuple[object, ...]:
    """Results can be ranked together only if LoadGen measured the same thing for each."""
    is_multi_stream = summary.scenario == "MultiStream"
    query_size = summary.values.get("samples_per_query") if is_multi_stream else None
    return summary.scenario, summary.score_name, _bound(summary), query_size


def _peak(own: RunResult | None, folder: Path | None) -> float | None:
    if own and own.performance:
        return own.performance.samples_per_second if own.mode == "find-peak" else None
    return DetailLog.read(file).peak if folder and (file := folder / DETAIL_LOG).exists() else None


def _logged_date(folder: Path | None) -> list[str]:
    if not (folder and (file := folder / DETAIL_LOG).is_file()):
        return []
    return _DATE.findall(file.read_text("utf-8-sig", "replace"))[:1]
