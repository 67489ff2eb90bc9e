"""The `submit` command."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, PositiveFloat

from rgat_bench.analysis.verify_result import TOLERANCE_HELP
from rgat_bench.backends.registry import BackendSettings
from rgat_bench.engine.settings import WorkloadSettings
from rgat_bench.errors import InputError
from rgat_bench.harness.settings import LoadSettings
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import option
from rgat_bench.runtime.flags import as_flags
from rgat_bench.runtime.settings import PresetSettings, RunSettings

if TYPE_CHECKING:
    from rgat_bench.submission.submitting import Submission


def _folder_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise InputError(f"{name!r} cannot name a folder: use letters, digits and . _ + -")
    return name


_FolderName = Annotated[str, AfterValidator(_folder_name)]


class SubmitSettings(WorkloadSettings):
    backend: BackendSettings
    presets: PresetSettings
    load: LoadSettings
    submitter: _FolderName = option(..., "your organisation, as MLCommons knows it")
    division: Literal["closed", "open"] = option("closed", "closed enforces every MLPerf rule")
    system: _FolderName | None = option(None, "the system's folder name (default: its hardware)")
    system_json: Path | None = option(None, "fields to add to the system description, or replace")
    tolerance: PositiveFloat | None = option(None, TOLERANCE_HELP)
    output: Path = option(Path("output/submission"), "the folder for the tree and the full logs")


@takes_options(SubmitSettings, "dataset_path")
def submit(**options: Any) -> "Submission":
    """Makes every run that a result needs, writes the submission tree, and checks it."""
    settings = SubmitSettings.of(options)
    if settings.division == "closed":
        settings = SubmitSettings.of(_for_closed(settings.given()))
    from rgat_bench.submission.submitting import Entrant, make_submission

    entrant = Entrant(settings.submitter, settings.division, settings.system, settings.system_json)
    run = RunSettings.of(settings.given_to_groups())
    return make_submission(run, entrant, settings.output, _command(settings), settings.tolerance)


def _for_closed(given: dict[str, Any]) -> dict[str, Any]:
    """Overrides defaults and tuned settings with those that are closest to the reference."""
    if given.get("draws", "fresh") != "fresh":
        raise InputError(
            "the closed division needs --draws fresh, since the reference draws at every call; "
            "--division open allows --draws fixed"
        )
    if given.get("placement", "training") != "training":
        raise InputError(
            "the closed division needs --placement training, since only the training set may "
            "order the rows; --division open allows --placement degree"
        )
    return given | {"draws": "fresh", "placement": "training"}


def _command(settings: SubmitSettings) -> str:
    return shlex.join(["rgat-bench", "submit", *as_flags(settings.flat("json", only_given=True))])
