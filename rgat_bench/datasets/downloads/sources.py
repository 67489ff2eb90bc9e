"""Lists where the datasets and the checkpoint are published, and their checksums."""

from typing import NamedTuple

from rgat_bench.datasets.igbh.layout import published_bytes

CHECKPOINT_MD5 = "81225f862db03e6042f68b088b84face"


class Source(NamedTuple):
    mirrors: tuple[str, ...]
    files: dict[str, str | None]
    """Each file's path below a mirror, and its md5 if one is published."""
    folder: str = "."
    """The files go to this folder, below the output folder."""
    unpacked_bytes: int = 0
    """The size of an archive once it is unpacked into `folder`, or 0 if it is no archive."""


_IGB = "https://igb-public-awsopen.s3.amazonaws.com"
_IGB_OHIO = "https://igb-public.s3.us-east-2.amazonaws.com"
_ARCHIVES = {
    "tiny": "83fbc1091497ff92cf20afe82fae0ade",
    "small": "2f42077be60a074aec24f7c60089e1bd",
    "medium": "7f0df4296eca36553ff3a6a63abbd347",
}
_FULL: dict[str, str | None] = {
    "conference/node_feat.npy": "898ff529b8cf972261fedd50df6377f8",
    "institute/node_feat.npy": "12eaeced22d17b4e97d4b4742331c819",
    "journal/node_feat.npy": "49d51b554b3004f10bee19d1c7f9b416",
    "fos/node_feat.npy": "3ef3df19e2475c387fec10bac82773df",
    "paper/node_label_19.npy": "be6fda45566e679bdb05ebea98ad16d4",
    "paper/node_label_2K.npy": "6eccab9a14f92f42be5b367c39002031",
    "paper__venue__conference/edge_index.npy": "541b8d43cd93579305cfb71961e10a7d",
    "paper__published__journal/edge_index.npy": "38505e83bde8e5cf94ae0a85afa60e13",
    "author__affiliated_to__institute/edge_index.npy": "e35dba208f81e0987207f78787c75711",
    "paper__written_by__author/edge_index.npy": "df39fe44bbcec93a640400e6d81ffcb5",
    "paper__topic__fos/edge_index.npy": "427fb350a248ee6eaa8c21cde942fda4",
    "paper__cites__paper/edge_index.npy": "f4897f53636c04a9c66f6063ec635c16",
    "paper/node_feat.npy": "71058b9ac8011bafa1c5467504452d13",
    "author/node_feat.npy": "2ec2512b554088381c04ec013e893c8d",
}
_CORA: dict[str, str | None] = {
    "ind.cora.allx": "c9083193a57057dd1238321e140194d7",
    "ind.cora.ally": "125d70817fe1fdbfdcad991995e81579",
    "ind.cora.test.index": "9b822cae1d01f41e8bf8782e20367c0e",
    "ind.cora.tx": "b29c36916768e1d2f55391c1aa9317ac",
    "ind.cora.ty": "48bf43f54fa5b86089a4bd0299795f10",
    "ind.cora.x": "190831eee19d8f330d89d94b40a65c5a",
    "ind.cora.y": "78344284e3ff7fd24eb9c307d51351eb",
    "ind.cora.graph": "b37c419cec179f45834467630c278e4c",
}

SOURCES = {
    size: Source(
        (f"{_IGB}/igb-heterogeneous",),
        {f"igb_heterogeneous_{size}.tar.gz": md5},
        size,
        published_bytes(size),
    )
    for size, md5 in _ARCHIVES.items()
} | {
    "large": Source(
        (f"{_IGB}/igb_large/processed", f"{_IGB_OHIO}/igb_large/processed"),
        dict.fromkeys(_FULL),
        "large/processed",
    ),
    "full": Source(
        (
            f"{_IGB}/IGBH/processed",
            f"{_IGB_OHIO}/IGBH/processed",
            "https://training.mlcommons-storage.org/graph_neural_network/datasets/igbh/full/processed",
        ),
        _FULL,
        "full/processed",
    ),
    "checkpoint": Source(
        ("https://inference.mlcommons-storage.org/R-GAT",), {"RGAT.pt": CHECKPOINT_MD5}
    ),
    "cora": Source(("https://github.com/kimiyoung/planetoid/raw/master/data",), _CORA, "Cora/raw"),
}
