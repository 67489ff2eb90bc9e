"""Says how a table's header may name the two ends of an edge."""

from rgat_bench.files.tables import Column, Table
from rgat_bench.graph.topology import Relation
from rgat_bench.records.progress import log

_SOURCE_NAMES = "source", "src", "from", "head", "u"
_TARGET_NAMES = "dst", "destination", "dest", "target", "tgt", "to", "tail", "v"


def edge_columns(relation: Relation) -> list[Column]:
    """Between two types, a header may also name the types, as `user_id,movie_id` does."""
    source, _, target = relation
    sources, targets = ([source], [target]) if source != target else ([], [])
    return [
        Column("source", [_SOURCE_NAMES, sources, ["start", "sender"]], [source]),
        Column("target", [_TARGET_NAMES, targets, ["end", "receiver"]], [target]),
    ]


def warn_of_pandas_header(table: Table) -> None:
    if table.first_row == ["0", "1"]:
        log.warning(
            "%s starts with 0,1, which is read as an edge. If it is pandas' header, delete that "
            "line.",
            table.file,
        )
