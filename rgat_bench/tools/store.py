"""The `store` job."""

from typing import Any

from rgat_bench.datasets.registry import DataSettings, open_dataset
from rgat_bench.errors import InputError
from rgat_bench.graph.stores import shared
from rgat_bench.tools.settings import StoreSettings


def store(**options: Any) -> dict[str, int]:
    """Publishes or drops a store, or does neither. Returns the bytes of each that then exists."""
    settings = StoreSettings.of(options)
    if settings.action != "publish":
        settings.refuse(DataSettings.model_fields, f"store {settings.action}")
    shared.clear_up()
    if settings.action != "list":
        if settings.name is None:
            raise InputError(f"say which store: store {settings.action} NAME")
        if settings.action == "publish":
            shared.publish(settings.name, open_dataset(settings))
        else:
            shared.drop(settings.name)
    return shared.sizes()
