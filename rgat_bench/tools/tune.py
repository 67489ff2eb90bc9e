"""The `tune` command."""

from typing import Any

from rgat_bench.analysis.tuning import TuneSettings, find_fastest
from rgat_bench.files.disk import require_writable
from rgat_bench.harness.conf import Conf
from rgat_bench.keywords import takes_options
from rgat_bench.runtime.output import publish_texts
from rgat_bench.runtime.tuned import TUNED_CONF, TUNED_FILE, TuneResult

_TARGET_MARGIN = 1.05


@takes_options(TuneSettings, "dataset_path")
def tune(**options: Any) -> TuneResult:
    """Finds the fastest settings for Offline, and saves them where `--tuned` can find them."""
    settings = TuneSettings.of(options)
    require_writable(settings.output)
    result = find_fastest(settings)
    target = round(_TARGET_MARGIN * result.samples_per_second, 2)
    conf = Conf({(settings.model.conf_name, "Offline", "target_qps"): target})
    texts = {TUNED_FILE: result.model_dump_json(indent=2), TUNED_CONF: conf.text()}
    publish_texts(texts, settings.output)
    return result
