"""The `download` command."""

from pathlib import Path
from typing import Any, Literal

from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import Listed, Settings, operand, option


class DownloadSettings(Settings):
    what: Literal["tiny", "small", "medium", "large", "full", "checkpoint", "cora"] = operand(
        ..., "a size of IGBH, MLCommons' RGAT.pt, or Cora"
    )
    output: Path = option(..., "the folder to give as --dataset-path afterwards")
    mirrors: Listed[str] | None = option(None, "addresses to use instead of the publishers'")


@takes_options(DownloadSettings, "what", "output")
def download(**options: Any) -> Path:
    """Fetches what is not yet there, and returns where it is. No existing file is replaced."""
    settings = DownloadSettings.of(options)
    from rgat_bench.datasets.downloads.fetching import fetch_source

    return fetch_source(settings.what, settings.output, settings.mirrors)
