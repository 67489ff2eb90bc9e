"""Finds samplers by name. A framework is imported only when its sampler is requested."""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager

from rgat_bench.errors import InputError
from rgat_bench.sampling.sampler import NeighbourSampler

_SAMPLERS = {
    "builtin": "sampler:NeighbourSampler",
    "dgl": "dgl:DglSampler",
    "gpu": "sampler:SamplerOnGpu",
    "graphbolt": "graphbolt:GraphBoltSampler",
    "pyg": "pyg:PygSampler",
}


def find_sampler(name: str) -> type[NeighbourSampler]:
    return pkgutil.resolve_name(f"{__package__}.{_SAMPLERS[name]}")


@contextmanager
def importing_dgl() -> Iterator[None]:
    """Turns DGL's many import errors, from the wrong torch or torchdata, into one message."""
    os.environ.setdefault("DGLBACKEND", "pytorch")
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"DGL cannot be imported ({cause}). In rgat-bench's repository, "
            "`conda env create -f environment-dgl.yml` makes an environment in which it can"
        ) from error
