"""Defines the result that a run returns and writes as `results.json`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from rgat_bench.errors import reading
from rgat_bench.graph.formats import FORMATS
from rgat_bench.harness.result import Mode, Performance, Score
from rgat_bench.records.results import Optimisation, Record, roughly

RESULTS_FILE = "results.json"
GENERATED = "the graph is generated"
EMBEDDED_AHEAD = "the candidates' embeddings were computed before the run"
GENERATED_CAUTION = "The graph is generated, so its figures say nothing about IGBH."
REQUESTS_DIGEST = "requests_digest"
"""A run that replayed a file of requests has this among its `backend` facts."""
_SHOWN_DIGITS = 12
_BUSY_CPU_SHARE = 0.1


class Work(Record):
    """Holds the mean minimum work per sample. Older files lack the fields with defaults."""

    operations: float | None
    """Is None for a user's module whose layers were not recognised."""
    feature_values: float
    rows: float | None = None
    """A batch reads each distinct row that it reaches once."""
    edges: float | None = None
    rows_alone: float | None = None
    """The rows that a sample reads in a batch of its own."""
    shares_too_much: bool = False

    def __str__(self) -> str:
        if self.operations is None:
            return f"{self.rows:,.0f} distinct rows and {self.edges:,.0f} edges"
        operations = f"{roughly(self.operations)} operations"
        if self.rows is None:
            return operations
        return f"{self.rows:,.0f} distinct rows, {self.edges:,.0f} edges and {operations}"

    @property
    def caution(self) -> str | None:
        if not self.shares_too_much:
            return None
        return (
            f"Alone, a sample reads {self.rows_alone:,.0f} rows. These batches share so many "
            "neighbours that the throughput says little about IGBH-full."
        )


class PeakRates(Record):
    """The machine reached these in a short test after the run."""

    operations_per_second: float
    bytes_per_second: float

    def shares(self, work: Work, feature_dtype: str, rate: float) -> dict[str, float]:
        """Returns the throughput as a share of the matrix ceiling and of the memory ceiling."""
        needed_bytes = work.feature_values * FORMATS[feature_dtype].value_bytes
        matrix = (
            {"matrix": rate * work.operations / self.operations_per_second}
            if work.operations
            else {}
        )
        return matrix | {"memory": rate * needed_bytes / self.bytes_per_second}


class GraphFacts(Record):
    node_type: str
    classes: int
    nodes: int
    edges: int
    widths: dict[str, int]
    digest: str
    """Covers all of a PyG graph, and evenly spaced edges and rows of any other."""
    samples_digest: str
    is_users: bool
    sample_name: str | None = None
    """Says what a sample is, if the task is links."""

    def __str__(self) -> str:
        return f"{self.nodes:,} nodes, {self.edges:,} edges, digest {self.digest[:_SHOWN_DIGITS]}"


class ModelFacts(Record):
    name: str
    convolutions: tuple[str, ...]
    digest: str | None
    """Covers the weights of a user's module. `checkpoint_md5` identifies our own models'."""

    def __str__(self) -> str:
        layers = f" of {' and '.join(self.convolutions)}" if self.convolutions else ""
        return (
            self.name + layers + (f", digest {self.digest[:_SHOWN_DIGITS]}" if self.digest else "")
        )


class RunResult(Record):
    format: Literal[1] = 1
    # MLCommons' reference writes these five and `accuracy_results`.
    runtime: str
    version: str
    time: int
    args: dict[str, Any]
    cmdline: str

    demo: bool
    graph: GraphFacts | None = None
    model: ModelFacts | None = None
    fallback_reason: str | None = None
    """Says why a run that named no backend could not use the GPU's kernels."""
    plan: str = "subgraph"
    plan_reason: str | None = None
    """Names the layer for which each batch ran on the whole graph."""
    sample_count: int
    """The dataset's distinct samples."""
    mode: Mode
    valid: bool
    invalid_reasons: list[str]
    not_submittable: list[str]
    performance: Performance | None
    accuracy_results: Score | None = None
    responses: Literal["classes", "float32", "int32"] = "classes"
    """Says whether each response in the accuracy log is a class, the outputs, or some targets."""
    work: Work | None = None
    """Is counted in a performance run's first batches."""
    peak_rates: PeakRates | None = None
    stage_seconds: dict[str, float]
    gpu_stage_seconds: dict[str, float] = Field(default_factory=dict)
    """These are by the GPU's clock, and overlap the host's."""
    other_load: float | None = None
    """The share of the run's cores that other processes used, where that can be measured."""
    client_limit: str | None = None
    """Says how our own client held an endpoint back, so that the figure is not the endpoint's."""
    peak_memory_bytes: int
    """Private memory, which leaves out the mapped dataset."""
    peak_gpu_memory_bytes: int | None
    loadgen: dict[str, Any]
    """LoadGen's effective settings."""
    audit: list[str] | None
    checkpoint_md5: str | None
    backend: dict[str, str]
    optimisations: list[Optimisation] | None = None
    """Is None if the backend does not declare them."""
    system: dict[str, str]
    nodes: list[dict[str, str]] = Field(default_factory=list)
    """Describes each machine of a cluster, as `system` describes this one."""

    @property
    def feature_dtype(self) -> str:
        return self.backend.get("feature_dtype") or self.args.get("feature_dtype") or "fp32"

    @property
    def replayed(self) -> str | None:
        """Names the file of requests that took the place of a dataset, if one did."""
        digest = self.backend.get(REQUESTS_DIGEST)
        return (
            digest and f"the requests of {self.args['requests']}, digest {digest[:_SHOWN_DIGITS]}"
        )

    @property
    def departures(self) -> list[str]:
        """Lists `not_submittable`. For a user's own graph, only what bears on the figure counts."""
        is_users = self.graph and self.graph.is_users
        return [each for each in self.not_submittable if each == EMBEDDED_AHEAD or not is_users]

    @property
    def is_generated(self) -> bool:
        return GENERATED in self.not_submittable

    @property
    def was_disturbed(self) -> bool:
        return (self.other_load or 0) > _BUSY_CPU_SHARE

    @property
    def logged_outputs(self) -> int | None:
        """Gives the number of outputs in a response, unless the responses are classes."""
        return self.graph.classes if self.graph and self.responses != "classes" else None

    @property
    def logged_type(self) -> str | None:
        return None if self.responses == "classes" else self.responses

    def ceiling_shares(self) -> dict[str, float]:
        if not (self.peak_rates and self.work and self.performance):
            return {}
        rate = self.performance.samples_per_second
        return self.peak_rates.shares(self.work, self.feature_dtype, rate)

    def differs_in(self, other: "RunResult") -> list[str]:
        """Names what makes the two runs' work differ, so that a ratio would mislead."""
        has_facts = bool(self.graph and other.graph)
        ours = self._work_done(has_facts)
        theirs = other._work_done(has_facts)
        return [name for name in ours if ours[name] != theirs[name]]

    def _work_done(self, has_facts: bool) -> dict[str, object]:
        args = self.args
        graph = self.graph if has_facts else None
        place: object = [args.get(n) for n in ("dataset", "dataset_path", "store", "num_classes")]
        if graph:  # IGBH's digest changes with the number format of its rows
            place = graph.model_dump(exclude=None if graph.is_users else {"digest"})
        weights = self.model.digest if self.model else None
        return {
            "graph": (place, self.sample_count),
            "requests": self.backend.get(REQUESTS_DIGEST),
            "model": weights or (args.get("model_name"), self.checkpoint_md5),
            "fan-outs": args.get("fanouts"),
            "task": [args.get(n) or None for n in ("decoder", "candidates", "include_known")],
            "time": [args.get("time_attribute"), args.get("temporal_strategy") == "last"],
        }

    def __repr__(self) -> str:
        outcome = self.accuracy_results.line if self.accuracy_results else self.mode
        if self.performance:
            outcome = f"{self.performance.samples_per_second:,.1f} samples/s"
        what = f"{self.args.get('scenario')}, {self.runtime} on {self.args['device']}"
        return f"<RunResult: {what}, {outcome}, {'VALID' if self.valid else 'INVALID'}>"

    __str__ = __repr__

    @model_validator(mode="after")
    def _check_entries(self) -> "RunResult":
        for field, needed in {"args": "dataset store device dtype", "system": "cpu"}.items():
            if missing := set(needed.split()) - getattr(self, field).keys():
                raise ValueError(f"{field} lacks {', '.join(sorted(missing))}")
        return self


def cautions_about(results: Sequence[RunResult]) -> list[str]:
    """Lists what a reader must know before trusting the speed of these runs."""
    cautions = []
    if any(result.is_generated and not result.demo for result in results):
        cautions.append(GENERATED_CAUTION)
    if loads := [result.other_load or 0 for result in results if result.was_disturbed]:
        cautions.append(
            f"The machine was busy: other work took {max(loads):.0%} of its cores' time."
        )
    return cautions + [result.client_limit for result in results if result.client_limit][:1]


def own_result(folder: Path | None) -> RunResult | None:
    """Reads the folder's `results.json`. Returns None if it is absent or another harness's."""
    if folder is None or not (file := folder / RESULTS_FILE).exists():
        return None
    with reading(file, "a run's results"):
        text = file.read_text(encoding="utf-8-sig")
        return RunResult.model_validate_json(text) if '"format"' in text else None
