"""The `serve` command."""

from typing import Any

from rgat_bench.options.keywords import takes_options
from rgat_bench.serving.settings import ServeSettings, require_libraries


@takes_options(ServeSettings, "dataset_path")
def serve(**options: Any) -> None:
    """Answers KServe's Open Inference Protocol over HTTP, until SIGTERM or Ctrl-C.

    SIGHUP loads the graph and the model again.
    """
    settings = ServeSettings.of(options)
    settings.refuse(["nodes"], "serve, which answers for any node")
    settings.for_engine().require_inputs()
    require_libraries("serve", "aiohttp", "prometheus_client")
    from rgat_bench.serving.operating import run_server

    run_server(settings)
