"""Fills each batch as far as its budgets allow."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rgat_bench.padding.size import AnyData, BatchPart, FixedSize, counts_of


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
                batch, total = [*batch, index], joined
            elif self.size.fits(counts):
                yield batch
                batch, total = [index], counts
            elif not self.skip_oversize:
                raise self.size.refusal(f"graph {index}", counts)
        if batch:
            yield batch
