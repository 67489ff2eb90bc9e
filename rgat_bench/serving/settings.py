"""The options of `predict` and `serve`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from rgat_bench.backends.registry import HTTP_BACKEND, NULL_BACKEND, BackendSettings
from rgat_bench.datasets.registry import FileOrObject
from rgat_bench.engine.settings import EngineSettings, OutputSettings, WorkloadSettings
from rgat_bench.errors import InputError
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, BatchSize, option

SUFFIXES = PARQUET, CSV, NPY = ".parquet", ".csv", ".npy"


class AnswerSettings(WorkloadSettings):
    backend: BackendSettings
    outputs: OutputSettings
    max_batchsize: BatchSize = option(DEFAULT_BATCH_SIZE, "the most ids that are sampled together")

    def for_engine(self, **more: object) -> EngineSettings:
        if self.backend.backend in (NULL_BACKEND, HTTP_BACKEND):
            raise InputError(f"--backend {self.backend.backend} computes no outputs")
        own = {"max_batchsize": self.max_batchsize, "keeps_outputs": True}
        return EngineSettings.of(self.given_to_groups() | own | more)


class PredictSettings(AnswerSettings):
    output: Path = Field(description=f"the file to write, whose suffix is {', '.join(SUFFIXES)}")
    pairs: FileOrObject | None = option(
        None, "score these pairs of a source and a target, from a .parquet, .csv or .npy file"
    )
    top_k: PositiveInt | None = option(None, "keep only this many best classes, with their scores")
    memory_limit: Annotated[float, Field(ge=0.5)] | None = option(
        None, "the most private memory for each process, in GB (default: what is free)"
    )

    @property
    def suffix(self) -> str:
        return self.output.suffix.lower()

    @model_validator(mode="after")
    def _check_output(self) -> "PredictSettings":
        if self.suffix not in SUFFIXES:
            raise InputError(f"--output must end in {', '.join(SUFFIXES)}")
        if self.suffix == NPY:
            unwritten = ["top_k", "recommend", *([] if self.pairs else ["id_attribute"])]
            self.refuse(unwritten, "a .npy file, which has the outputs alone")
        if self.pairs:
            self.refuse(["recommend", "nodes"], "--pairs")
        self.recommending.require_a_number()
        if self.outputs.layer is not None:
            self.refuse(["top_k"], "--layer, which gives no classes")
        return self


class ServeSettings(AnswerSettings):
    host: str = option("127.0.0.1", "the address to listen on; any but loopback needs a token")
    port: Annotated[int, Field(ge=0, le=65535)] = option(8000, "the port, or 0 for any free one")
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = option(
        "model", "the model's name in URLs"
    )
    max_body: PositiveFloat = option(8.0, "the largest request, in MB")
    max_ids: PositiveInt = option(4096, "the most ids, and the most new nodes, in one request")
    max_queue: PositiveInt = option(256, "the most requests that wait or run")
    max_connections: PositiveInt = option(1000, "the most open connections")
    idle_timeout: PositiveFloat = option(
        30.0, "the seconds for which a connection may idle, or take to send or receive a body"
    )
    state: Path | None = option(None, "take updates to the graph, and keep them in this folder")
    state_from: PositiveInt | None = option(
        None, "the first change in --state that this graph lacks; earlier ones are dropped for good"
    )
    drain: NonNegativeFloat = option(
        1.0, "the seconds between failing readiness and closing the port, after SIGTERM"
    )
    log_format: Literal["text", "json"] = option("text", "the form of the log's lines")
    warm_up_only: bool = option(
        False, "compile the kernels that serving needs, and exit, as when building an image"
    )

    @model_validator(mode="after")
    def _check_links(self) -> "ServeSettings":
        self.refuse(["recommend"], "a server, where each request gives its own k")
        if not self.state:
            self.refuse(["state_from"], "a server without --state")
        elif self.scale.asks_for_workers:
            raise InputError("--state needs the graph in one process, and workers cannot follow it")
        return self


def require_libraries(what: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        from rgat_bench.host.versions import install_command  # --help does not need it

        raise InputError(f"{what} needs {' and '.join(missing)}: {install_command(*missing)}")
