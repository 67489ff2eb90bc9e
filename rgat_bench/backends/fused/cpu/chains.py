"""Groups the updates that one task can run in turn, so that the rows between them stay in cache."""

from collections import Counter

from rgat_bench.network.description import Aggregator, Table
from rgat_bench.network.planning import PlannedUpdate

Chain = list[PlannedUpdate]
"""Each later update reads only the node's own row of the one before, which has no other reader."""


def chains_of(planned: list[PlannedUpdate], splits_logits: bool) -> list[Chain]:
    """The chains are in the order of their first updates. Logits in several parts join none."""
    readers = Counter(table for each in planned for table in each.inputs())
    chains = list[Chain]()
    by_end = dict[Table, Chain]()
    for each in planned:
        chain = None
        is_split = splits_logits and each is planned[-1]
        if [term.aggregator for term in each.update.terms] == [Aggregator.OWN] and not is_split:
            (source,) = each.inputs()
            chain = by_end.get(source) if readers[source] == 1 else None
        if chain is None:
            chains.append(chain := [])
        chain.append(each)
        by_end[each.output] = chain
    return chains
