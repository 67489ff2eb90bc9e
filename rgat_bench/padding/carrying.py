"""Gives a sampled and padded subgraph the attributes of the graph that it came from."""

import copy

import torch
from torch import Tensor

from rgat_bench.errors import InputError
from rgat_bench.padding.attributes import BatchConformer, store_of
from rgat_bench.padding.size import AnyData, BatchPart, FixedSize
from rgat_bench.padding.values import Attribute, attributes_of


class AttributeCopier:
    def __init__(self, data: AnyData, size: FixedSize) -> None:
        """`data` must come from `dense`."""
        (self._data,), self._owners = BatchConformer().conform([data])
        self._size = size
        self._attributes = [a for a in attributes_of(self._data) if a.name != "edge_index"]
        self._with_ids = set()
        for attribute in self._attributes:
            store, name = attribute.store, attribute.name
            owner = self._owners.get(key := (store._key, name))
            if not owner and _is_ragged(attribute):
                raise InputError(f"{attribute} has a tensor for each node or edge; join them")
            if _holds_node_ids(attribute):
                self._with_ids.add(key)

    def __call__(self, padded: AnyData) -> AnyData:
        """Adds the attributes to `padded`, which must have masks, `n_id` and `e_id`."""
        batch = copy.copy(self._data)
        for store in padded.stores:
            store_of(batch, store._key).update(store)
        for attribute in self._attributes:
            key = attribute.store._key
            name = attribute.name
            sampled = store_of(padded, key)
            holds_ids = (key, name) in self._with_ids
            if name in sampled and name not in ("n_id", "e_id"):
                continue
            value = attribute.store[name]
            owner = self._owners.get((key, name))
            # Per-node ids, such as `node_index`, keep the graph's numbering, as in PyG's loaders.
            renumbers = holds_ids and owner != BatchPart("nodes", key)
            if owner:
                ids = sampled["n_id" if owner.level == "nodes" else "e_id"]
                pad_value = 0 if holds_ids or name in sampled else self._size.pad_value(owner)
                real = ids[sampled[f"{owner.level}_mask"]]
                value = attribute.selected(real, len(ids), -1 if renumbers else pad_value)
            if renumbers and key is None:
                value = _renumbered(value, padded, attribute)
            elif renumbers:
                ends = zip(value, (padded[key[0]], padded[key[2]]), strict=True)
                value = torch.stack([_renumbered(row, nodes, attribute) for row, nodes in ends])
            store_of(batch, key)[name] = value
        return batch


def _is_ragged(attribute: Attribute) -> bool:
    store, name = attribute.store, attribute.name
    if not isinstance(store[name], list) or not hasattr(store, "is_node_attr"):
        return False
    return store.is_node_attr(name) or ("edge_index" in store and store.is_edge_attr(name))


def _holds_node_ids(attribute: Attribute) -> bool:
    """Detects node ids: integers that PyG offsets when it collates, and that are all in range."""
    value = attribute.store[attribute.name]
    store = attribute.store
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        return False
    if "batch" in attribute.name or not (limit := attribute.increment(attribute.name, value)).any():
        return False
    if store._key is not None and (value.dim() != 2 or len(value) != 2):
        return False
    return bool(((value >= 0) & (value < limit.to(value.device))).all())


def _renumbered(ids: Tensor, nodes: AnyData, attribute: Attribute) -> Tensor:
    """Converts graph node ids to batch ids. A node outside the batch becomes a padding node."""
    known, places = nodes.n_id[nodes.nodes_mask].sort(stable=True)
    wanted = ids.cpu().contiguous().long()
    is_known = torch.isin(wanted, known)
    if len(known) == nodes.num_nodes and not is_known.all():
        raise InputError(f"{attribute} needs a padding node, and a batch fills the node budget")
    numbers = torch.full_like(wanted, nodes.num_nodes - 1)
    numbers[is_known] = places[torch.searchsorted(known, wanted[is_known])]
    return numbers.to(ids)
