"""Moves the rows of an edge attribute from the user's order of edges into an adjacency's."""

from collections.abc import Iterable, Iterator

import numpy as np

from rgat_bench.graph.topology import Adjacency, EdgeList
from rgat_bench.host.compiled import kept_kernel


def put_in_stored_order(
    adjacency: Adjacency,
    pieces: Iterable[EdgeList],
    given: np.ndarray,
    stored: np.ndarray,
    repeats: np.ndarray,
) -> Iterator[int]:
    """Fills `stored`, and yields each piece's length. Repeated edges keep their order.

    `repeats` is scratch memory, with a zero for each edge.
    """
    start = 0
    for sources, targets in pieces:
        u, v = np.array(sources, np.int64), np.array(targets, np.int64)
        stored[_places(*adjacency, u, v, repeats)] = given[start : start + len(sources)]
        start += len(sources)
        yield len(sources)


@kept_kernel()
def _places(
    offsets: np.ndarray, sources: np.ndarray, u: np.ndarray, v: np.ndarray, repeats: np.ndarray
) -> np.ndarray:
    places = np.empty(len(u), np.int64)
    for edge in range(len(u)):
        start = offsets[v[edge]]
        end = offsets[v[edge] + 1]
        first = start + np.searchsorted(sources[start:end], u[edge])
        places[edge] = first + repeats[first]
        repeats[first] += 1
    return places
