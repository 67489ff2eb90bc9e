"""Works out which of a network's updates the logits need, and for which nodes."""

from typing import NamedTuple

from rgat_bench.graph.topology import Attribute
from rgat_bench.network.description import FEATURES, Network, Table, Update


class PlannedUpdate(NamedTuple):
    output: Table
    hops: int
    """The update computes the nodes within this many hops of a seed."""
    update: Update

    def inputs(self) -> set[Table]:
        return {table for term in self.update.terms for table in term.tables(self.output)}

    def widen(self, hops: dict[Table, int]) -> None:
        """Raises each table's entry to the hops within which this update reads it."""
        for term in self.update.terms:
            source, target = term.tables(self.output)
            hops[target] = max(hops.get(target, 0), self.hops)
            hops[source] = max(hops.get(source, 0), self.hops + bool(term.relation))


def planned_updates(network: Network, seed_type: str) -> list[PlannedUpdate]:
    """Lists the updates that must run, in order. The last gives the logits."""
    hops = {network.logits(seed_type): 0}
    planned = list[PlannedUpdate]()
    for output, update in reversed(network.updates(seed_type).items()):
        if output not in hops:
            continue
        planned.append(PlannedUpdate(output, hops[output], update))
        planned[-1].widen(hops)
    return planned[::-1]


def attribute_tables(network: Network, seed_type: str) -> dict[Table, Attribute]:
    """Lists the nodes' attributes that the logits need."""
    read = {table for each in planned_updates(network, seed_type) for table in each.inputs()}
    return {table: network.attribute_of(table) for table in sorted(read) if table.layer < FEATURES}


def hops_needed(network: Network, seed_type: str) -> int:
    planned = planned_updates(network, seed_type)
    return max(hops + bool(update.relations) for _, hops, update in planned)
