"""The options of `fused`."""

from rgat_bench.settings import Settings, option


class FusedOptions(Settings):
    heading = "fused"

    autotune: bool = option(
        False,
        "on cuda, time each kernel's tilings once, and keep the fastest (not yet run on a GPU)",
    )
