"""The options of `bench`, and the configurations that they span."""

import itertools
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, PositiveFloat, PositiveInt, model_validator

from rgat_bench.backends.registry import DEFAULT_BACKENDS
from rgat_bench.engine.settings import WorkloadSettings
from rgat_bench.graph.formats import FORMATS, Dtype
from rgat_bench.harness.settings import Amount
from rgat_bench.options.pickling import NameOrObject, PickledOption
from rgat_bench.options.settings import BatchSize, Listed, SmallCount, option


class Configuration(NamedTuple):
    backend: str | PickledOption
    dtype: str | None
    """This is None for the `--command` harness."""
    feature_dtype: str | None
    threads: int | None
    max_batchsize: int | None

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class BenchSettings(WorkloadSettings):
    """Any other option is kept for the backends that declare it."""

    model_config = ConfigDict(extra="allow")

    backends: Listed[NameOrObject] = option(
        DEFAULT_BACKENDS, "the backends to compare; without --command, the last is the baseline"
    )
    dtypes: Listed[Dtype] = option(("fp32",), f"any of {', '.join(FORMATS)}")
    feature_dtype: Dtype | Listed[Dtype] | None = option(
        None, "one or more number formats for the feature rows"
    )
    threads: SmallCount | Listed[SmallCount] | None = option(
        None, "one or more numbers of CPU threads (default: every core)"
    )
    batch_sizes: Listed[BatchSize] = option(
        (256, 1024), "the batch sizes for Offline; Server has a run's own unless they are given"
    )
    scenario: Literal["Offline", "SingleStream", "Server"] = option(
        "Offline", "LoadGen's scenario; Server draws latency against load"
    )
    max_latency: Amount = option(0.1, "Server's bound on the 99th percentile latency, in seconds")
    qps: Listed[Amount] | None = option(None, "Server's rates (default: a search for the highest)")
    repeats: PositiveInt = option(3, "rounds, each running every configuration once; not in Server")
    time: PositiveFloat = option(10.0, "about how many seconds each run, or each rate, lasts")
    command: str | None = option(
        None,
        "another harness to run as the baseline; {batch}, {scenario}, {user_conf} and {output} "
        "are filled in, and it must write LoadGen's logs in {output}",
    )
    output: Path = option(Path("output/bench"), "the folder for bench.json")

    @property
    def batches(self) -> list[int | None]:
        if self.scenario == "Server" and "batch_sizes" not in self.model_fields_set:
            return [None]
        return [1] if self.scenario == "SingleStream" else list(dict.fromkeys(self.batch_sizes))

    def configurations(self) -> list[Configuration]:
        axes = self.backends, self.dtypes, _each(self.feature_dtype), _each(self.threads)
        kinds: list[tuple] = list(dict.fromkeys(itertools.product(*axes)))
        if self.command:
            kinds.append(("command", None, None, None))
        return [Configuration._make([*kind, batch]) for batch in self.batches for kind in kinds]

    def baseline_of(self, config: Configuration) -> Configuration:
        if self.command:
            return Configuration("command", None, None, None, config.max_batchsize)
        return config._replace(backend=self.backends[-1])

    @model_validator(mode="after")
    def _check_scenario(self) -> "BenchSettings":
        unused = {"Offline": [], "SingleStream": ["batch_sizes"]}.get(self.scenario)
        self.refuse(
            ["command"] if unused is None else [*unused, "max_latency", "qps"], self.scenario
        )
        return self


def _each(value: Any) -> tuple:
    return value if isinstance(value, tuple) else (value,)
