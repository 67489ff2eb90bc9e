"""The number formats of feature rows and matrix products. Importing this does not import torch."""

from typing import Annotated, NamedTuple

from rgat_bench.options.settings import OneOf


class NumberFormat(NamedTuple):
    torch_name: str
    value_bytes: int
    scaled_to: float | None = None
    """An 8-bit row is stored with a scale that makes its largest magnitude this value."""


FORMATS = {
    "fp32": NumberFormat("float32", 4),
    "bf16": NumberFormat("bfloat16", 2),
    "fp16": NumberFormat("float16", 2),
    "int8": NumberFormat("int8", 1, scaled_to=127),
    "fp8": NumberFormat("float8_e4m3fn", 1, scaled_to=448),
}
FEATURE_FORMATS = tuple(FORMATS)
FLOAT_FORMATS = tuple(name for name, kind in FORMATS.items() if not kind.scaled_to)

Dtype = Annotated[str, OneOf(FEATURE_FORMATS)]

TOLERANCES = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05, "int8": 0.1, "fp8": 0.15}
"""An answer's error may be this share of a sample's largest logit."""
