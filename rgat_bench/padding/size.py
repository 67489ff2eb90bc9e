"""Sets the fixed size of a batch, and fills each batch as far as that allows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import is_sparse, to_edge_index

from rgat_bench.errors import InputError

AnyData: TypeAlias = Data | HeteroData


class BatchPart(NamedTuple):
    """Names what one budget limits: the nodes of a type, the edges of a type, or the graphs."""

    level: str  # "nodes", "edges" or "graphs"
    type: Any = None  # in a HeteroData, the node or edge type

    def __str__(self) -> str:
        return self.level if self.type is None else f"{self.level} of type {self.type!r}"

    def ends(self) -> tuple["BatchPart", "BatchPart"]:
        """Returns the source and target nodes of these edges."""
        source, _, target = self.type or (None, None, None)
        return BatchPart("nodes", source), BatchPart("nodes", target)


GRAPHS = BatchPart("graphs")


def stores_of(graph: AnyData) -> dict[BatchPart, Any]:
    nodes = {BatchPart("nodes", store._key): store for store in graph.node_stores}
    edges = {
        BatchPart("edges", store._key): store
        for store in graph.edge_stores
        if "edge_index" in store or _sparse_name(store)
    }
    return nodes | edges


def counts_of(graphs: Iterable[AnyData]) -> Counter[BatchPart]:
    counts: Counter[BatchPart] = Counter()
    for graph in graphs:
        counts[GRAPHS] += getattr(graph, "num_graphs", 1)
        for part, store in stores_of(graph).items():
            counts[part] += node_count(store) if part.level == "nodes" else _edge_count(store)
    return counts


def node_count(store: Any) -> int:
    if (count := store.num_nodes if len(store) else 0) is None:
        raise InputError(
            f"the number of {BatchPart('nodes', store._key)} is unknown; set num_nodes"
        )
    return int(count)


def sparse_edges(store: Any) -> tuple[str, Tensor, Tensor] | None:
    """Returns the name, edges and values of a sparse adjacency that stands for `edge_index`."""
    if not (name := _sparse_name(store)):
        return None
    matrix = store[name]
    if getattr(matrix, "is_sparse", False):
        matrix = matrix.clone()  # PyG marks a COO tensor as coalesced, in place
    index, values = to_edge_index(matrix)
    return name, index.flip(0) if name == "adj_t" else index, values


def _sparse_name(store: Any) -> str | None:
    names = () if "edge_index" in store else ("adj_t", "adj")
    return next((name for name in names if is_sparse(store.get(name))), None)


def _edge_count(store: Any) -> int:
    edges = sparse_edges(store)
    index = edges[1] if edges else store.edge_index
    # PyG's collater leaves NumPy arrays in a list.
    return sum(part.shape[-1] for part in (index if isinstance(index, list) else [index]))


@dataclass(frozen=True)
class FixedSize:
    """`nodes` and `edges` are each one budget for all types, or a dict of budgets by type.

    Padding needs room of its own: a graph slot, and a node at each end of padding edges. Only a
    batch that fills a budget exactly needs neither.
    """

    nodes: int | Mapping[str, int]
    edges: int | Mapping[tuple[str, str, str], int]
    graphs: int = 2
    node_pad_value: float = 0
    edge_pad_value: float = 0
    graph_pad_value: float = 0

    @classmethod
    def from_loader(cls, loader: Iterable[AnyData]) -> "FixedSize":
        """Returns the maximum of each count over the loader's batches, plus one."""
        largest: dict[BatchPart, int] = {}
        for batch in loader:
            largest |= {p: max(n, largest.get(p, 0)) for p, n in counts_of([batch]).items()}
        if not largest:
            raise InputError("the loader gave no batch to take sizes from")
        return cls.above(largest)

    @classmethod
    def above(cls, counts: Mapping[BatchPart, int]) -> "FixedSize":
        """Returns budgets with room for these counts and for padding."""
        budgets = {part: count + 1 for part, count in counts.items()}
        nodes, edges = (
            budgets.get(BatchPart(level))
            or {p.type: n for p, n in budgets.items() if p.level == level}
            for level in ("nodes", "edges")
        )
        return cls(nodes, edges, budgets[GRAPHS])

    def pad_value(self, part: BatchPart) -> float:
        return getattr(self, f"{part.level.removesuffix('s')}_pad_value")

    def budget(self, part: BatchPart) -> int:
        given = getattr(self, part.level)
        if isinstance(given, Mapping) and part.type not in given:
            raise InputError(f"there is no budget for {part}")
        return given[part.type] if isinstance(given, Mapping) else given

    def excess(self, counts: Counter[BatchPart]) -> Iterator[tuple[BatchPart, int]]:
        """Yields each budget that the padded batch would exceed, and by how much, nodes first."""
        short = [part for part, count in counts.items() if count < self.budget(part)]
        padding = {end for part in short if part.level == "edges" for end in part.ends()}
        padding |= {GRAPHS for part in short if part != GRAPHS}
        for part in sorted(counts, key=lambda part: part.level != "nodes"):
            if (over := counts[part] + (part in padding) - self.budget(part)) > 0:
                yield part, over

    def fits(self, counts: Counter[BatchPart]) -> bool:
        return not any(self.excess(counts))

    def refusal(self, what: str, counts: Counter[BatchPart]) -> InputError:
        part, over = next(self.excess(counts))
        more = " and one for padding" if counts[part] < self.budget(part) + over else ""
        return InputError(
            f"{what} has {counts[part]} {part}{more}; the budget is {self.budget(part)}"
        )


@dataclass(frozen=True)
class StreamPackingSampler:
    """Serves as a `batch_sampler`. A batch ends when the next graph would exceed any budget."""

    dataset: Sequence[AnyData]
    size: FixedSize
    sampler: Iterable[int] | None = None
    """Sets the order, such as torch's `RandomSampler`. The default is the dataset's order."""
    skip_oversize: bool = False
    """Leaves out a graph that is too large alone, instead of raising."""

    def __iter__(self) -> Iterator[list[int]]:
        batch: list[int] = []
        total: Counter[BatchPart] = Counter()
        for index in range(len(self.dataset)) if self.sampler is None else self.sampler:
            counts = counts_of([self.dataset[index]])
            (joined := total.copy()).update(counts)
            if self.size.fits(joined):
                batch = [*batch, index]
                total = joined
            elif self.size.fits(counts):
                yield batch
                batch = [index]
                total = counts
            elif not self.skip_oversize:
                raise self.size.refusal(f"graph {index}", counts)
        if batch:
            yield batch
