"""The `predict` command."""

from pathlib import Path
from typing import Any

from rgat_bench.files.disk import require_no_input, require_writable
from rgat_bench.host.isolation import call_isolated
from rgat_bench.options.keywords import takes_options
from rgat_bench.serving.settings import NPY, PredictSettings, require_libraries


@takes_options(PredictSettings, "dataset_path")
def predict(**options: Any) -> Path:
    """Writes the model's outputs for nodes, its scores for pairs, or its recommendations."""
    settings = PredictSettings.of(options)
    settings.for_engine().require_inputs()
    if settings.suffix != NPY:
        require_libraries(f"a {settings.suffix} file", "pyarrow")
    file = settings.output.resolve()
    inputs = settings.data.dataset_path, settings.data.nodes, settings.model.model_path
    of_links = settings.pairs, settings.recommending.candidates
    require_no_input(settings.output, "--output", *inputs, *of_links)
    require_writable(file.parent)
    call_isolated("rgat_bench.serving.predicting:write_answers", settings, file)
    return settings.output
