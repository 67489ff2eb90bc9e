"""Lists the readers by name. Each is imported only when its dataset is opened."""

from rgat_bench.datasets.igbh.sizes import IGBH_SIZES

DEFAULT_DATASET = "igbh-dgl-tiny"

READERS = {
    "cora": "rgat_bench.datasets.planetoid:read_planetoid",
    "citeseer": "rgat_bench.datasets.planetoid:read_planetoid",
    "pubmed": "rgat_bench.datasets.planetoid:read_planetoid",
    "acm": "rgat_bench.datasets.hgb:read_hgb",
}
"""Each is a function `read(path, name)` that returns PyG's `HeteroData` or `Data`."""

DATASET_NAMES = (*IGBH_SIZES, *READERS)
