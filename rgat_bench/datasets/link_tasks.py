"""Makes LoadGen's samples from the pairs that a graph has for one relation."""

from pathlib import Path
from typing import Any

import numpy as np

from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.datasets.registry import IdSettings, RecommendingSettings
from rgat_bench.datasets.selection import SelectedTask, Selection, read_ids
from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.dates import as_times
from rgat_bench.graph.links import PAIRS, BestTargets, PairScores, chosen_relation
from rgat_bench.graph.topology import ONLY_RELATION, Relation, compress
from rgat_bench.options.pickling import PickledOption


class LinkTask(SelectedTask):
    def __init__(self, dataset: Dataset, relation: Relation, count: int) -> None:
        self.relation = relation
        super().__init__("the graph", dataset.task.node_type, count, Selection())

    def __str__(self) -> str:
        relation = "" if self.relation == ONLY_RELATION else f" of {self.relation}"
        is_ranked = isinstance(self.wanted, BestTargets)
        return f"{'recommendations' if is_ranked else 'pairs'}{relation}"

    def stated_classes(self) -> None:
        return None

    def given_split(self, split: str) -> None:
        return None


class PairTask(LinkTask):
    """Each pair stands where a node would: it has a label, and a number in `query_nodes`."""

    wanted = PairScores()
    sample_name = "pair"

    def __init__(self, dataset: Dataset, relation: Relation) -> None:
        pairs, self._labels = pairs_of(dataset, relation)
        self._pairs = np.ascontiguousarray(pairs.T)
        self.times = times_of_pairs(dataset, relation, len(self._pairs))
        super().__init__(dataset, relation, len(self._pairs))

    @property
    def samples(self) -> np.ndarray:
        return self._pairs

    def given_labels(self) -> np.ndarray | None:
        return self._labels


class RecommendingTask(LinkTask):
    """A sample is a source with held-out links, which are its pairs whose labels are positive."""

    def __init__(self, dataset: Dataset, relation: Relation, wanted: BestTargets) -> None:
        pairs, labels = pairs_of(dataset, relation)
        times = times_of_pairs(dataset, relation, pairs.shape[1])
        if labels is not None:
            is_positive = (labels.reshape(len(labels), -1) > 0).any(1)
            pairs = pairs[:, is_positive]
            times = None if times is None else times[is_positive]
        if not pairs.size:
            raise InputError("--recommend needs held-out links, and no pair has a positive label")
        count = dataset.node_counts[relation.source]
        self.wanted = wanted
        self.held_out = compress([(pairs[1], pairs[0])], count)
        """Lists each source's targets."""
        self.query_nodes = np.unique(pairs[0])
        if times is not None:  # a source is asked at the time of its first held-out link
            order = np.lexsort((times, pairs[0]))
            self.times = times[order[pairs[0][order].searchsorted(self.query_nodes)]]
        super().__init__(dataset, relation, count)

    @property
    def sample_name(self) -> str:
        return self.relation.source

    def given_labels(self) -> None:
        return None


def relation_in(dataset: Dataset, named: tuple[str, ...] | None) -> Relation:
    return chosen_relation(named or (), dataset.schema.relations, dataset.relations_with_pairs())


def link_task(
    dataset: Dataset, relation: Relation, settings: RecommendingSettings, ids: IdSettings
) -> LinkTask:
    settings.require_a_number()
    if not settings.recommend:
        return PairTask(dataset, relation)
    candidates = listed_ids(settings.candidates)
    if candidates is not None:
        own_ids = OwnIds(dataset, ids.id_attribute, [relation.target])
        candidates = own_ids.nodes(candidates, relation.target, "--candidates")
    wanted = BestTargets(settings.recommend, settings.include_known, candidates)
    return RecommendingTask(dataset, relation, wanted)


def listed_ids(given: Path | PickledOption | None) -> Any:
    return read_ids(given) if isinstance(given, Path) else given and given.content


def pairs_of(dataset: Dataset, relation: Relation) -> tuple[np.ndarray, np.ndarray | None]:
    if relation not in dataset.relations_with_pairs():
        raise InputError(
            f"the graph has no pairs to score; give it PyG's {PAIRS} for that relation, or "
            f"pos_{PAIRS} and neg_{PAIRS}"
        )
    pairs, labels = dataset.given_pairs(relation)
    if not pairs.size:
        raise InputError(f"the graph's {PAIRS} is empty")
    return pairs, labels


def times_of_pairs(dataset: Dataset, relation: Relation, count: int) -> np.ndarray | None:
    if (given := dataset.times_of_pairs(relation)) is None:
        return None
    if len(times := as_times(given, "edge_label_time").reshape(-1)) != count:
        raise InputError(f"the graph needs an edge_label_time for each of its {count:,} pairs")
    return times
