"""IGBH's names and published sizes."""

from rgat_bench.graph.topology import Relation

NODE_TYPES = ("paper", "author", "institute", "fos", "journal", "conference")
CITES = Relation("paper", "cites", "paper")
STORED_RELATIONS = (
    CITES,
    Relation("paper", "written_by", "author"),
    Relation("author", "affiliated_to", "institute"),
    Relation("paper", "topic", "fos"),
    Relation("paper", "published", "journal"),
    Relation("paper", "venue", "conference"),
)
LABEL_FILES = {2983: "node_label_2K.npy", 19: "node_label_19.npy"}
GENERATED_MARKER = "generated.json"
OFFICIAL_WIDTH = 1024
FULL_PAPERS = 269_346_174
LARGE_PAPERS = {"large": 100_000_000, "full": FULL_PAPERS}
"""These sizes' files have no headers, so the reference takes their lengths from a table."""

# These serve only to estimate disk space. The real counts come from the files.
NODES = {
    "tiny": 558_498,
    "small": 3_147_758,
    "medium": 26_024_718,
    "large": 217_689_437,
    "full": 547_360_534,
}
EDGES = {
    "tiny": 1_962_714,
    "small": 25_488_616,
    "medium": 239_492_193,
    "large": 2_004_750_425,
    "full": 5_542_659_465,
}


def folder_name(relation: Relation) -> str:
    return "__".join(relation)


def published_bytes(size: str) -> int:
    return 4 * OFFICIAL_WIDTH * NODES[size] + 16 * EDGES[size]
