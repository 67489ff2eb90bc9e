"""Defines what `tune` saves, and applies it to a run's settings."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_serializer

from rgat_bench.errors import InputError, reading
from rgat_bench.options.settings import flag
from rgat_bench.records.progress import log
from rgat_bench.records.results import Record, gigabytes
from rgat_bench.runtime.settings import RunSettings, system_options

TUNED_FILE = "tuned.json"
TUNED_CONF = "user.conf"
_AXES = ("max_batchsize", "threads", "workers")
_DISPLACED_BY = {
    "model_path": {"random_weights"},
    "random_weights": {"model_path"},
    "workers": {"threads"},
    "ray_address": {"threads", "workers", "in_memory"},
    "store": {"dataset", "dataset_path", "prepared", "layout", "num_classes", "in_memory"},
    "dataset_path": {"store"},
    "model": {"model_name", "model_path", "random_weights"},
}


class TuneTrial(Record):
    options: dict[str, int | str]
    samples_per_second: float | None
    """Is None if the trial could not run."""
    peak_memory_bytes: int | None
    problem: str | None = None
    """Says why the trial could not be chosen."""
    verdict: str | None = None
    """A trial that seemed faster was tested against the best before it, with this result."""

    def cells(self) -> dict[str, str]:
        """Returns the trial's row of a table. The last cell is text."""
        values = {name.replace("_", " "): self.options.get(name, "") for name in _AXES}
        return {name: f"{v:,}" if isinstance(v, int) else v for name, v in values.items()} | {
            "samples/s": f"{self.samples_per_second:,.1f}" if self.samples_per_second else "",
            "memory GB": gigabytes(self.peak_memory_bytes),
            "": self.problem or self.verdict or "",
        }


class TuneResult(Record):
    format: Literal[1] = 1
    time: int | None = None
    folder: Path
    options: dict[str, Any]
    """The keywords to pass to `run`."""
    objects: list[str] = Field(default_factory=list)
    """These options were objects, of which `tuned.json` holds only the names."""
    samples_per_second: float
    system: dict[str, str]
    trials: list[TuneTrial]
    backend: str | None = None
    demo: bool = False
    cautions: list[str] = Field(default_factory=list)

    def best(self) -> str:
        flags = " ".join(
            f"{flag(name)} {self.options[name]}" for name in _AXES if self.options.get(name)
        )
        return f"{flags}, {self.samples_per_second:,.1f} samples/s"

    def __repr__(self) -> str:
        return f"<TuneResult: {self.best()}>"

    __str__ = __repr__

    @field_serializer("options", when_used="json")
    def _name_objects(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {name: str(options[name]) for name in self.objects}


def with_tuned(settings: RunSettings) -> RunSettings:
    """Overrides the saved options with the given ones. Any change drops the saved target."""
    given = settings.given()
    folder = settings.presets.tuned
    if not folder:
        return settings
    with reading(file := folder / TUNED_FILE, "what tune writes"):
        tuned = TuneResult.model_validate_json(file.read_text(encoding="utf-8-sig"))
    if missing := [name for name in tuned.objects if given.get(name) is None]:
        raise InputError(
            f"{file} cannot hold the object that was given as {missing[0]}; pass it again"
        )
    saved = tuned.options | {name: given[name] for name in tuned.objects}
    changed = [name for name in _DISPLACED_BY if given.get(name) and given[name] != saved.get(name)]
    displaced = {other for name in changed for other in _DISPLACED_BY[name]}
    options = {name: value for name, value in saved.items() if name not in displaced} | given
    now, then = (RunSettings.of(each).flat() for each in (options, saved))
    plugin_options = now.keys() - RunSettings.options().keys()
    if all(
        now.get(name) == then.get(name) for name in {*system_options(), *saved, *plugin_options}
    ):
        return RunSettings.of(options)
    log.info("The flags change what was tuned, so its target throughput is not used.")
    return RunSettings.of(options | {"tuned": None})
