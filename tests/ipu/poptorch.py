"""A stand-in for PopTorch that computes on the CPU, and enforces PopTorch's documented rules."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__version__ = f"stand-in on Python {sys.version.split()[0]} and torch {torch.__version__}"

_SUPPORTED = {
    *("index_select", "gather", "scatter_add", "scatter_reduce", "where", "masked_fill"),
    *("leaky_relu", "_softmax", "exp", "add", "sub", "mul", "div", "mm", "addmm", "cat"),
    *("t", "view", "expand", "select", "slice", "unsqueeze", "alias", "detach", "_to_copy"),
    *("zeros_like", "new_zeros"),
}


def ipuHardwareIsAvailable(count=1):
    return count <= int(os.environ.get("STAND_IN_IPUS", "0"))


class Options:
    def __init__(self):
        self.given = {"iterations": 1, "replicas": 1, "simulator": False}
        self.Precision = SimpleNamespace(
            setPartialsType=lambda t: self.given.update(partials=str(t))
        )

    def deviceIterations(self, count):
        self.given["iterations"] = count

    def replicationFactor(self, count):
        self.given["replicas"] = count

    def useIpuModel(self, wanted):
        self.given["simulator"] = wanted

    def enableExecutableCaching(self, path):
        self.given["cache"] = path


class _OnlySupported(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.overloadpacket.__name__ not in _SUPPORTED:
            raise RuntimeError(f"PopTorch does not support {operation}")
        return operation(*arguments, **keywords or {})


class inferenceModel:
    def __init__(self, model, options):
        if model.training:
            raise RuntimeError("the model must be in eval()")
        self._model, self._given, self._shapes = model, options.given, None
        if not (self._given["simulator"] or ipuHardwareIsAvailable(self._given["replicas"])):
            raise RuntimeError("no IPU")
        replicas = self._given["replicas"]
        if replicas not in ((1,) if self._given["simulator"] else (1, 2, 4, 8, 16, 32, 64)):
            raise RuntimeError(f"cannot make {replicas} replicas")

    def compile(self, *inputs):
        if self._shapes:
            raise RuntimeError("compiled twice")
        self._shapes = [(tensor.shape, tensor.dtype) for tensor in inputs]
        self(*inputs)

    def __call__(self, *inputs):
        count = self._given["iterations"] * self._given["replicas"]
        if [(tensor.shape, tensor.dtype) for tensor in inputs] != self._shapes:
            raise RuntimeError("the inputs are not those that it was compiled for")
        for tensor in inputs:
            if not tensor.numel() or len(tensor) % count:
                raise RuntimeError(f"{list(tensor.shape)} cannot be split {count} ways")
            if not tensor.is_floating_point() and (tensor.dtype, tensor.dim()) != (torch.int32, 1):
                raise RuntimeError("indices must be 1-D int32")
        parts = list(zip(*(tensor.chunk(count) for tensor in inputs)))
        with torch.no_grad(), _OnlySupported():
            return torch.cat([self._model(*part) for part in parts])

    def destroy(self):
        Path("destroyed.json").write_text(json.dumps(self._given))
