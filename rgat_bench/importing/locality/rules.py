"""Says whose rows each of torch's operators gives, or that it is not known to be local.

A local forward pass only ever changes rows one by one, selects some by a mask, reads them at the
ends of edges, and adds them up at the targets. None of those depends on the order of the edges.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgat_bench.importing.calling import tensors_in
from rgat_bench.importing.locality.origins import NotLocalError, Origin, Origins, RowAxis

Arguments = dict[str, Any]
"""An operator's arguments, by the names in its schema."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LAYOUTS = _names(
    "alias detach expand lift_fresh permute reshape_alias squeeze t transpose unsafe_view "
    "unsqueeze view"
)
"""These only view the same rows in another shape."""
FILLS = _names("empty full ones zeros new_empty new_full new_ones new_zeros empty_strided")
_COPIES = _names("clone copy flip repeat roll stack to_copy")
_KEEP_ONLY_THE_SHAPE = _names("empty_like fill full_like ones_like zero zeros_like")
# These, like all that torch tags as pointwise, are local unless their `dim` is the rows' axis.
_ROW_WISE = _names(
    """
    celu elu floor_divide gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu mish
    log_sigmoid_forward prelu_kernel rrelu_with_noise rsub silu softplus softshrink threshold
    masked_fill where complex polar constant_pad_nd
    addmm addmv baddbmm bmm mm mv trilinear linalg_cross
    all amax amin aminmax any argmax argmin count_nonzero cummax cummin cumprod cumsum kthvalue
    linalg_vector_norm log_softmax logcumsumexp logsumexp max mean median min nansum norm prod
    safe_softmax softmax sort std std_mean sum topk var var_mean
    native_group_norm native_layer_norm fused_rms_norm
    """
)
_BATCH_AXES = dict.fromkeys(
    _names(
        """
        adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d convolution max_pool2d_with_indices
        native_multi_head_attention scaled_dot_product_flash_attention_for_cpu
        transformer_encoder_layer_fwd
        """
    ),
    0,
) | {"mkldnn_rnn_layer": 1}


def result_of(name: str, is_pointwise: bool, given: Arguments, origins: Origins) -> Origin:
    """At least one of the arguments has a note in `origins`."""
    if name in _RULES:
        return _RULES[name](name, given, origins)
    if not (
        is_pointwise or name in _ROW_WISE | _COPIES | _KEEP_ONLY_THE_SHAPE | _BATCH_AXES.keys()
    ):
        raise unknown(name)
    rows = [each for each in map(origins.rows, tensors_in(given)) if each]
    if name in _BATCH_AXES and rows[0].axis != _BATCH_AXES[name]:
        raise NotLocalError(f"runs {name} along the nodes")
    if name != "stack":  # its `dim` is a new one
        require_other_axis(name, given, origins)
    if name in _COPIES:
        return _aligned(given, origins, _source_type(tensors_in(given), origins))
    compares_ids = name in ("eq", "ne") and len(rows) == 2 and rows[0].id_type == rows[1].id_type
    if not (compares_ids or name in _KEEP_ONLY_THE_SHAPE):
        _require_no_ids(given, origins)
    return _aligned(given, origins)


def unknown(name: str) -> NotLocalError:
    if name == "local_scalar_dense":
        return NotLocalError("reads a value into Python")
    return NotLocalError(f"calls {name}, which is not known to treat each row by itself")


def require_other_axis(name: str, given: Arguments, origins: Origins) -> None:
    """Refuses an operator whose `dim` is the axis of the rows. With no `dim`, it takes all axes."""
    tensor = next(tensors_in(given))
    key = next((key for key in ("dim", "dims") if key in given), None)
    if key and (rows := origins.rows(tensor)):
        axes = [given[key]] if isinstance(given[key], int) else given[key] or [rows.axis]
        if rows.axis in [axis % tensor.ndim for axis in axes]:
            raise NotLocalError(f"takes a {name} across the nodes or edges")


def _aligned(operands: object, origins: Origins, source_type: str | None = None) -> Origin:
    """Joins operands that must all have the same rows, or be the same for every row."""
    found = [(tensor, origins.rows(tensor)) for tensor in tensors_in(operands)]
    first, *others = (rows.origin for _, rows in found if rows)
    if not all(map(first.has_rows_of, others)):
        raise NotLocalError("combines the rows of different nodes")
    for constant in (tensor for tensor, rows in found if not rows):
        _require_uniform(constant, len(first.owners))
    return first.joined(*others)._replace(source_type=source_type)


def _require_uniform(constant: Tensor, length: int) -> None:
    axes = [axis for axis, size in enumerate(constant.shape) if size == length]
    if axes[1:] or (axes and (constant != constant.narrow(axes[0], 0, 1)).any()):
        raise NotLocalError("keeps a value for each node or edge")


def _require_no_ids(operands: object, origins: Origins) -> None:
    if any(rows and rows.id_type for rows in map(origins.rows, tensors_in(operands))):
        raise NotLocalError("computes with node ids")


def _source_type(tensors: Iterable[Tensor], origins: Origins) -> str | None:
    types = {rows.origin.source_type if rows else None for rows in map(origins.rows, tensors)}
    if len(types) > 1:
        raise NotLocalError("computes with node ids")
    return types.pop()


def _batch_norm(name: str, given: Arguments, origins: Origins) -> Origin:
    if given.get("training"):
        raise NotLocalError("normalises with the statistics of all nodes")
    return _aligned(given, origins)


def _against_a_table(name: str, given: Arguments, origins: Origins) -> Origin:
    """Each row is compared with all of the second operand, which must therefore be a constant."""
    _, *tables = given.values()
    if any(map(origins.has, tensors_in(tables))):
        raise NotLocalError("combines the rows of different nodes")
    _require_no_ids(given, origins)
    return _aligned(given, origins)


def _concatenate(name: str, given: Arguments, origins: Origins) -> Origin:
    parts = [part for part in given["tensors"] if part.numel()]
    source_type = _source_type(parts, origins)
    rows = list(map(origins.rows, parts))
    if all(each.axis != given["dim"] % parts[0].ndim for each in rows if each):
        return _aligned(parts, origins, source_type)
    known = [each.origin for each in rows if each and each.axis == given["dim"] % parts[0].ndim]
    if len(known) < len(parts) or len({origin.node_type for origin in known}) > 1:
        raise NotLocalError("concatenates along the nodes")
    owners = np.concatenate([origin.owners for origin in known])
    return known[0].joined(*known)._replace(owners=owners)


def _indices(name: str, given: Arguments) -> tuple[Tensor, dict[int, Tensor]]:
    """Returns the tensor that is indexed, and the index into each of its axes that has one."""
    if name == "embedding":
        return given["weight"], {0: given["indices"]}
    tensor = given["self"]
    if "indices" in given:
        return tensor, {n: index for n, index in enumerate(given["indices"]) if index is not None}
    return tensor, {
        given.get("dim", 0) % tensor.ndim: given["index" if "index" in given else "mask"]
    }


def _index_of_rows(
    tensor: Tensor, indices: dict[int, Tensor], origins: Origins
) -> tuple[int, RowAxis] | None:
    """Finds the index that chooses among the rows. Any other only chooses within each row."""
    rows = origins.rows(tensor)
    found = None
    for axis, index in indices.items():
        chooser = origins.rows(index)
        if chooser and (chooser.id_type or index.dtype == torch.bool):
            if (
                found
                or (rows and rows.axis != axis)
                or (index.dtype == torch.bool and index.ndim > 1)
            ):
                raise NotLocalError("indexes in an unusual way")
            found = axis, chooser
        elif (rows and rows.axis == axis) or (index.dtype == torch.bool and index.ndim > 1):
            raise NotLocalError("picks nodes or edges by their places")
    return found


def _read(name: str, given: Arguments, origins: Origins) -> Origin:
    tensor, indices = _indices(name, given)
    if not (found := _index_of_rows(tensor, indices, origins)):
        return _aligned([tensor, indices], origins, _source_type([tensor], origins))
    axis, chooser = found
    rows = origins.rows(tensor)
    if not chooser.id_type:
        chosen = _aligned([tensor, indices], origins, _source_type([tensor], origins))
        return chosen._replace(owners=chosen.owners[indices[axis].numpy()])
    _require_no_ids(tensor, origins)
    nodes = origins.every_node[chooser.id_type]
    edges = _aligned(indices, origins)
    if not rows:
        if tensor.shape[axis] != len(nodes.owners):
            raise NotLocalError("keeps a value for each node or edge")
        _require_uniform(tensor, len(nodes.owners))
        return edges
    # PyG's softmax sums into only as many rows as reach the last target.
    if chooser.are_own_ids and rows.origin.has_rows_of(_first(nodes, tensor.shape[axis])):
        return edges.joined(rows.origin)
    if not rows.origin.has_rows_of(nodes):
        raise NotLocalError("looks node ids up in other rows than those nodes'")
    return edges.joined(rows.origin.one_hop_on())


def _write(name: str, given: Arguments, origins: Origins) -> Origin:
    tensor, indices = _indices(name, given)
    values = [given[key] for key in ("src", "source", "values") if key in given]
    _require_no_ids([tensor, values], origins)
    is_masked_fill = all(index.shape == tensor.shape for index in indices.values()) and not any(
        value.ndim for value in values
    )
    if name == "index_put" and is_masked_fill and indices[0].dtype == torch.bool:
        return _aligned([tensor, indices, values], origins)
    if not (found := _index_of_rows(tensor, indices, origins)):
        return _aligned([tensor, indices, values], origins)
    axis, chooser = found
    rows = origins.rows(tensor)
    if not chooser.id_type:
        whole = _aligned([tensor, indices], origins)
        chosen = whole._replace(owners=whole.owners[indices[axis].numpy()])
        if not any(map(origins.has, values)):
            return whole
        if not (written := _aligned(values, origins)).has_rows_of(chosen):
            raise NotLocalError("combines the rows of different nodes")
        return whole.joined(written)
    edges = _at_targets(chooser, _aligned([indices, values], origins))
    overwrites = name in ("index_put", "index_copy", "scatter") and not (
        given.get("accumulate") or "reduce" in given
    )
    if overwrites and any(map(origins.has, values)) and np.bincount(edges.owners).max() > 1:
        raise NotLocalError("keeps the last of each node's edges")
    targets = _first(edges, tensor.shape[axis])
    if not rows:
        _require_uniform(tensor, tensor.shape[axis])
    elif not rows.origin.has_rows_of(targets):
        raise NotLocalError("adds the rows of edges to other nodes than their targets")
    return targets.joined(rows.origin) if rows else targets


def _count(name: str, given: Arguments, origins: Origins) -> Origin:
    if not ((chooser := origins.rows(given["self"])) and chooser.id_type):
        raise NotLocalError("counts values across the nodes or edges")
    edges = _at_targets(chooser, _aligned(given, origins))
    return _first(edges, max(given["minlength"], 1 + int(edges.owners.max())))


def _chosen_ids(name: str, given: Arguments, origins: Origins) -> Origin:
    mask = given["self"]
    nodes = _aligned(given, origins)
    if mask.ndim != 1 or mask.dtype != torch.bool or not origins.is_every_node(nodes):
        raise NotLocalError("picks nodes or edges by their places")
    return nodes._replace(owners=nodes.owners[mask.numpy()], source_type=nodes.node_type)


def _at_targets(index: RowAxis, edges: Origin) -> Origin:
    if not index.are_own_ids:
        raise NotLocalError("sums over outgoing edges, and a subgraph has only incoming ones")
    return edges


def _first(origin: Origin, count: int) -> Origin:
    return origin._replace(owners=np.arange(count))


_RULES: dict[str, Callable[[str, Arguments, Origins], Origin]] = {
    **dict.fromkeys(_names("embedding gather index index_select masked_select"), _read),
    **dict.fromkeys(_names("scatter scatter_add scatter_reduce"), _write),
    **dict.fromkeys(_names("index_add index_copy index_fill index_put index_reduce"), _write),
    **dict.fromkeys(_names("native_batch_norm native_batch_norm_legit_no_training"), _batch_norm),
    **dict.fromkeys(_names("bucketize cdist_forward euclidean_dist isin"), _against_a_table),
    "bincount": _count,
    "nonzero": _chosen_ids,
    "cat": _concatenate,
}
