"""The budgets that every batch is padded to."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch_geometric.data import Data, HeteroData

from rgat_bench.errors import InputError

AnyData: TypeAlias = Data | HeteroData


class Part(NamedTuple):
    """What a budget limits."""

    level: str  # "nodes", "edges" or "graphs"
    type: Any = None  # in a HeteroData, the node or edge type

    def __str__(self) -> str:
        return self.level if self.type is None else f"{self.level} of type {self.type!r}"

    def ends(self) -> tuple["Part", "Part"]:
        """The nodes that these edges join."""
        source, _, target = self.type or (None, None, None)
        return Part("nodes", source), Part("nodes", target)


GRAPHS = Part("graphs")


def stores_of(graph: AnyData) -> dict[Part, Any]:
    nodes = {Part("nodes", store._key): store for store in graph.node_stores}
    edges = {Part("edges", s._key): s for s in graph.edge_stores if "edge_index" in s}
    return nodes | edges


def counts_of(graphs: Iterable[AnyData]) -> Counter[Part]:
    counts: Counter[Part] = Counter()
    for graph in graphs:
        counts[GRAPHS] += getattr(graph, "num_graphs", 1)
        for part, store in stores_of(graph).items():
            counts[part] += store.num_nodes if part.level == "nodes" else store.edge_index.shape[1]
    return counts


@dataclass(frozen=True)
class FixedSize:
    """`nodes` and `edges` are one number for every type, or a number for each.

    Padding needs room of its own: a graph slot, and a node at each end of padding edges. Only a
    batch that fills a budget exactly does without.
    """

    nodes: int | Mapping[str, int]
    edges: int | Mapping[tuple[str, str, str], int]
    graphs: int = 2
    node_pad_value: float = 0
    edge_pad_value: float = 0
    graph_pad_value: float = 0

    @classmethod
    def from_loader(cls, loader: Iterable[AnyData]) -> "FixedSize":
        """The largest of each count among the loader's batches, plus one."""
        largest: dict[Part, int] = {}
        for batch in loader:
            largest |= {p: max(n + 1, largest.get(p, 0)) for p, n in counts_of([batch]).items()}
        if not largest:
            raise InputError("the loader gave no batch to take sizes from")
        nodes, edges = (
            largest.get(Part(level)) or {p.type: n for p, n in largest.items() if p.level == level}
            for level in ("nodes", "edges")
        )
        return cls(nodes, edges, largest[GRAPHS])

    def budget(self, part: Part) -> int:
        given = getattr(self, part.level)
        if isinstance(given, Mapping) and part.type not in given:
            raise InputError(f"there is no budget for {part}")
        return given[part.type] if isinstance(given, Mapping) else given

    def excess(self, counts: Counter[Part]) -> Iterator[tuple[Part, int]]:
        """Each budget that a batch and its padding would pass, and by how much; nodes first."""
        short = [part for part, count in counts.items() if count < self.budget(part)]
        padding = {end for part in short if part.level == "edges" for end in part.ends()}
        padding |= {GRAPHS for part in short if part != GRAPHS}
        for part in sorted(counts, key=lambda part: part.level != "nodes"):
            if (over := counts[part] + (part in padding) - self.budget(part)) > 0:
                yield part, over

    def fits(self, counts: Counter[Part]) -> bool:
        return not any(self.excess(counts))

    def refusal(self, what: str, counts: Counter[Part]) -> InputError:
        part, over = next(self.excess(counts))
        more = " and one for padding" if counts[part] < self.budget(part) + over else ""
        return InputError(
            f"{what} has {counts[part]} {part}{more}; the budget is {self.budget(part)}"
        )
