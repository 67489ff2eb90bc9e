"""Lists the readers by name. Each is imported only when its dataset is opened."""

from pathlib import Path

from rgat_bench.datasets.igbh.sizes import IGBH_SIZES

DEFAULT_DATASET = "igbh-dgl-tiny"
PYG_FILE, GRAPHBOLT = "pyg", "graphbolt"
GRAPHBOLT_METADATA = "metadata.yaml"

READERS = {
    "cora": "rgat_bench.datasets.planetoid:read_planetoid",
    "citeseer": "rgat_bench.datasets.planetoid:read_planetoid",
    "pubmed": "rgat_bench.datasets.planetoid:read_planetoid",
    "acm": "rgat_bench.datasets.hgb:read_hgb",
    PYG_FILE: "rgat_bench.datasets.pyg_file:read_pyg_file",
}
"""Each is a function `read(path, name)` that returns PyG's `HeteroData` or `Data`."""

DATASET_NAMES = (*IGBH_SIZES, *READERS, GRAPHBOLT)


def dataset_at(path: Path | None) -> str:
    """Recognises a user's own graph, for when no dataset is named."""
    if path and (path.suffix == ".yaml" or (path / GRAPHBOLT_METADATA).is_file()):
        return GRAPHBOLT
    return PYG_FILE if path and path.is_file() else DEFAULT_DATASET
