"""The names of IGBH's sizes, and the constants of MLPerf's split. This imports nothing heavy."""

from typing import Literal

IGBH_SIZES = {
    "igbh-dgl-tiny": "tiny",
    "igbh-dgl-small": "small",
    "igbh-dgl-medium": "medium",
    "igbh-dgl-large": "large",
    "igbh-dgl": "full",
    "igbh": "full",
}
IgbhSize = Literal["tiny", "small", "medium", "large", "full"]
SPLIT_SEED, VALIDATION_FRACTION = 42, 0.005
