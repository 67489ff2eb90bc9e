"""Identifies a graph or an update. Journals keep these digests, so the methods cannot change."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.endpoints.protocol import InferRequest
from rgat_bench.graph.source import GraphSource, evenly_spaced
from rgat_bench.graph.stores.freshness import edge_digest

_PIECE_VALUES = 1 << 22
_LABELS = "y", "label", "labels"


def graph_digest(source: GraphSource, own_ids: OwnIds) -> str:
    """Covers the edges, features, attributes and ids. Labels and splits may change."""
    edges = [
        (tuple(relation), edge_digest(adjacency.pieces()))
        for relation, adjacency in source.graph.adjacency.items()
    ]
    nodes = [(t, count, _checksum(_rows(source, t))) for t, count in source.node_counts.items()]
    attributes = [
        (str(key), _checksum([values]))
        for key, values in source.attributes.items()
        if not (key.name in _LABELS or key.name.endswith("mask"))
    ]
    described = repr([sorted(edges), sorted(nodes), sorted(attributes)])
    return hashlib.sha256(described.encode() + own_ids.digest()).hexdigest()


def update_digest(request: InferRequest) -> bytes:
    """Is the same whether the tensors came as JSON or as binary data."""
    inputs = sorted((name, each.shape, each.tolist()) for name, each in request.inputs.items())
    return hashlib.sha256(repr((inputs, request.add_reverse)).encode()).digest()[:16]


def _rows(source: GraphSource, node_type: str) -> Iterator[np.ndarray]:
    count = source.node_counts[node_type]
    read = source.given_rows(node_type)
    if (wide := source.form.wide_features.get(node_type)) is not None:
        entries = wide.to_sparse_coo().coalesce()
        yield from (entries.indices().numpy(), entries.values().float().numpy())
    elif source.is_igbh:  # it has terabytes of rows, which nobody edits
        yield read(evenly_spaced(count)).numpy()
    else:
        step = max(1, _PIECE_VALUES // source.schema.widths[node_type])
        for start in range(0, count, step):
            yield read(np.arange(start, min(start + step, count))).numpy()


def _checksum(pieces: Iterable[np.ndarray]) -> int:
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(np.ascontiguousarray(piece).reshape(-1).data, checksum)
    return checksum
