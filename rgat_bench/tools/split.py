"""The `split` command."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rgat_bench.datasets.igbh.sizes import SPLIT_SEED, VALIDATION_FRACTION, IgbhSize
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import Seed, Settings, option


class SplitSettings(Settings):
    path: Path = option(..., "IGBH's folder")
    dataset_size: IgbhSize = option("full", "which size to split")
    random_seed: Seed = option(SPLIT_SEED, "the seed of the shuffle; the default is MLPerf's")
    num_classes: int = option(2983, "2983 or 19; in full, fewer papers have a 2983-class label")
    validation_frac: Annotated[float, Field(gt=0, le=0.4)] = option(
        VALIDATION_FRACTION, "the share of the labelled papers to validate on"
    )
    calibration: bool = option(False, "also write calibration.txt")
    output: Path | None = option(None, "default: the processed folder, where runs look")


@takes_options(SplitSettings, "path")
def split(**options: Any) -> Path:
    """Writes train_idx.pt and val_idx.pt, and returns their folder. It replaces no other split."""
    settings = SplitSettings.of(options)
    from rgat_bench.datasets.igbh.reader import processed_folder
    from rgat_bench.datasets.igbh.splits import split_papers, write_split
    from rgat_bench.datasets.igbh.task import map_labels

    source = processed_folder(settings.path, settings.dataset_size)
    papers = len(map_labels(source, settings.num_classes))
    folder = settings.output or source
    chosen = split_papers(
        papers, settings.num_classes, settings.random_seed, settings.validation_frac
    )
    write_split(chosen, folder, settings.calibration)
    return folder
