"""Pads sizes and tensors to the widths that kernels work in."""

from torch import Tensor
from torch.nn.functional import pad


def widened(values: Tensor, width: int) -> Tensor:
    """Pads the last dimension with zeros. A tensor that is wide enough is not copied."""
    missing = width - values.shape[-1]
    return pad(values, (0, missing)) if missing else values.detach()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
