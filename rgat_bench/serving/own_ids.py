"""Reads the ids by which a user knows the nodes, from one of their attributes."""

from numbers import Integral

import numpy as np

from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import as_array
from rgat_bench.graph.dataset import Dataset


def own_ids(dataset: Dataset, node_type: str, attribute: str) -> np.ndarray | None:
    """Returns an integer or a string for each node, or None if the type lacks the attribute."""
    if (given := dataset.node_attribute(node_type, attribute)) is None:
        return None
    where, count = f"--id-attribute {attribute}", dataset.node_counts[node_type]
    with reading(where, "a list of integers or of text in UTF-8"):
        ids = np.array(given, object) if isinstance(given, list | tuple) else as_array(given)
        if ids.dtype.kind == "S":
            ids = np.char.decode(ids)
        if ids.dtype == object and all(isinstance(each, Integral) for each in ids.flat):
            ids = ids.astype(np.uint64 if ids.size and ids.max() >= 2**63 else np.int64)
    is_text = ids.dtype.kind == "U" or (
        ids.dtype == object and all(isinstance(e, str) for e in ids.flat)
    )
    if ids.shape not in ((count,), (count, 1)) or not (is_text or ids.dtype.kind in "iu"):
        raise InputError(
            f"{where} must be an integer or a string for each of the {count:,} nodes of the type "
            f"{node_type}, not {ids.dtype} {list(ids.shape)}"
        )
    return ids.reshape(-1)


def required_ids(dataset: Dataset, attribute: str) -> np.ndarray:
    if (ids := own_ids(dataset, dataset.seed_type, attribute)) is None:
        raise InputError(
            f"the nodes of the type {dataset.seed_type} have no attribute {attribute!r}"
        )
    return ids
