"""The `store` command."""

from typing import Any, Literal

from rgat_bench.datasets.registry import DataSettings, TimeSettings
from rgat_bench.errors import InputError
from rgat_bench.models.registry import OFFICIAL_MODEL, NameOrFactory, needs_self_loops
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import Settings, operand, option


class StoreSettings(Settings):
    data: DataSettings
    action: Literal["publish", "list", "drop"] = operand("list", "what to do")
    name: str | None = operand(None, "what --store will call it")
    model_name: NameOrFactory = option(OFFICIAL_MODEL, "the model, which may need self-loops added")
    time_attribute: str | None = option(
        None, "keep the order of the edges, which --temporal-strategy last needs for these times"
    )


@takes_options(StoreSettings, "action", "name")
def store(**options: Any) -> dict[str, int]:
    """Publishes, drops or only lists shared stores. Returns the bytes of each that then exists."""
    settings = StoreSettings.of(options)
    if settings.action != "publish":
        settings.refuse(
            [*DataSettings.options(), "model_name", "time_attribute"], f"store {settings.action}"
        )
    from rgat_bench.datasets.clocks import clock_for
    from rgat_bench.datasets.opening import open_dataset
    from rgat_bench.graph.stores import shared

    shared.remove_unfinished()
    if settings.action != "list":
        if settings.name is None:
            raise InputError(f"say which store: store {settings.action} NAME")
        if settings.action == "publish":
            self_loops = needs_self_loops(settings.model_name)
            times = TimeSettings.of({"time_attribute": settings.time_attribute})
            dataset = open_dataset(
                settings.data, self_loops=self_loops, time_attribute=times.attribute
            )
            dataset.clock = clock_for(dataset, times)
            shared.publish(settings.name, dataset)
        else:
            shared.drop(settings.name)
    return shared.sizes()
