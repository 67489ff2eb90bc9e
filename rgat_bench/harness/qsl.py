"""Implements LoadGen's query sample library (QSL)."""

from collections.abc import Sequence

import numpy as np


class QSL:
    """A sample is a node id. Nothing is loaded ahead, because sampling and fetching are timed."""

    def __init__(self, nodes: np.ndarray) -> None:
        self._nodes = nodes

    def __len__(self) -> int:
        return len(self._nodes)

    def nodes_of(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        return self._nodes[indices]

    def load(self, indices: list[int]) -> None:
        pass

    unload = load
