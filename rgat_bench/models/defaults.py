"""Each model's usual size and training. Importing this is cheap, for `--help`."""

from typing import NamedTuple

from rgat_bench.settings import OFFICIAL_FANOUTS, as_typed


class Defaults(NamedTuple):
    hidden: int
    heads: int
    fanouts: tuple[int, ...]
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float


DEFAULTS = {
    "rgat": Defaults(512, 4, OFFICIAL_FANOUTS, 10, 256, 0.001, 0.0),
    "gcn": Defaults(16, 1, (4, 2), 50, 16, 0.01, 0.0005),
}


def stated_default(name: str) -> str:
    rgat, gcn = (as_typed(getattr(DEFAULTS[model], name)) for model in ("rgat", "gcn"))
    return f"(default: {rgat}; gcn: {gcn})"
