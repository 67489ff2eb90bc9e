"""Defines the options for neighbour sampling."""

from typing import Literal

from rgat_bench.options.settings import OFFICIAL_FANOUTS, Fanouts, Seed, Settings, as_typed, option


class SamplingSettings(Settings):
    heading = "sampling"

    sampling: Literal["shared", "disjoint"] = option(
        "shared", "disjoint makes each answer independent of its batch"
    )
    draws: Literal["fixed", "fresh"] = option(
        "fixed", "fresh draws each batch's edges anew, as the reference does"
    )
    fanouts: Fanouts | None = option(
        None,
        "edges drawn at each hop, or -1 for all "
        f"(default: the model's; {as_typed(OFFICIAL_FANOUTS)} for rgat)",
    )
    seed: Seed = option(0, "the seed of the neighbour sampler and of random weights")
