"""The `forecast` command."""

from typing import Any

from rgat_bench.analysis.forecasting.result import (
    EFFORT,
    FORECAST_FILE,
    QUICK_EFFORT,
    ForecastResult,
    ForecastSettings,
)
from rgat_bench.files.disk import require_writable
from rgat_bench.host.isolation import call_isolated
from rgat_bench.options.keywords import takes_options
from rgat_bench.runtime.output import publish_texts


@takes_options(ForecastSettings)
def forecast(**options: Any) -> ForecastResult:
    """Estimates what IGBH-full will take on this machine, in a few minutes and with no dataset."""
    settings = ForecastSettings.of(options)
    require_writable(settings.output)
    job = "rgat_bench.analysis.forecasting.forecaster:make_forecast"
    result = call_isolated(job, settings, QUICK_EFFORT if settings.quick else EFFORT)
    publish_texts({FORECAST_FILE: result.model_dump_json(indent=2)}, settings.output)
    return result
