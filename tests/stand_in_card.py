"""A stand-in for a CUDA card, on the CPU and Triton's interpreter. It is never a measure of one.

It labels memory as on the card or pinned, and refuses what CUDA would: mixing devices, NumPy's view
of the card's memory, a kernel that is given pageable memory, and waiting during a capture. A
captured graph replays its calls with their arguments frozen. `install` changes its whole process.
"""

import json
import os
import sys
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rgat_bench.host import isolation

VARIABLE = "RGAT_BENCH_TEST_CARD"
"""Holds the JSON of `install`'s arguments, for the processes that a test starts."""
NAME = "a stand-in, not a GPU"
CARD, PINNED, MEMORY = "card", "pinned", 8 << 30

state = SimpleNamespace(registered={}, cached_bytes=0, has_faulted=False, capture_modes=[])
_here, _one_kernel = threading.local(), threading.RLock()
_unwatched = torch._C.DisableTorchFunction
_WAITS = {"item", "tolist", "cpu", "nonzero", "unique", "__bool__", "__int__"}
_MAY_MIX = {
    *("copy_", "__setitem__", "__getitem__", "__set__", "type_as", "expand_as", "view_as"),
    *("is_same_size", "_has_compatible_shallow_copy_type"),
}


def place_of(tensor):
    with _unwatched():
        if tensor.layout != torch.strided or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            return None
        if any(0 <= tensor.data_ptr() - start < size for start, size in state.registered.items()):
            return PINNED
        return getattr(tensor.untyped_storage(), "place", None)


def _placed(tensor, place):
    with _unwatched():
        if not tensor.is_meta and tensor.layout == torch.strided:
            tensor.untyped_storage().place = place
    return tensor


def _is_card(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _capturing():
    return getattr(_here, "graph", None)


def _synchronize(*_):
    if state.has_faulted:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if _capturing():
        raise RuntimeError("CUDA error: waiting is not permitted during a capture")


class _Card(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            faked = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
            is_faked = function.__self__.__name__ in faked and place_of(args[0]) == CARD
            return faked[function.__self__.__name__] if is_faked else function(*args)
        uses_card = any(place_of(each) == CARD for each in _tensors((args, kwargs)))
        if uses_card and name in _WAITS:
            _synchronize()
        if uses_card and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "pin_memory":
            return _placed(args[0].clone(), PINNED)
        if uses_card and name == "_parse_to":
            return torch.device("cuda", 0), *function(*args, **kwargs)[1:]
        if uses_card and name == "__deepcopy__":
            return _placed(function(*args, **kwargs), CARD)
        if name in ("to", "cpu", "cuda", "type_as"):
            return _moved(name, function, *args, **kwargs)
        if uses_card:
            _require_one_device(name, args, kwargs)
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if uses_card and is_in_place and _capturing():
            _capturing().calls.append(lambda: function(*args, **kwargs))
            return args[0]
        return _computed(function, args, kwargs, uses_card)


def _moved(name, function, tensor, *options, **named):
    was_on_card = place_of(tensor) == CARD
    if name == "cuda":
        return tensor if was_on_card else _placed(tensor.clone(), CARD)
    to_card = was_on_card and name != "cpu"
    for option in (*options, named.get("device")):
        if isinstance(option, torch.Tensor | str | torch.device):
            to_card = place_of(option) == CARD if torch.is_tensor(option) else _is_card(option)
    if was_on_card and not to_card:
        _synchronize()
    named = {key: "cpu" if _is_card(value) else value for key, value in named.items()}
    moved = function(tensor, *("cpu" if _is_card(each) else each for each in options), **named)
    if to_card != was_on_card and not moved.is_meta:
        moved = moved.clone()
    return _placed(moved, CARD) if to_card else moved


def _require_one_device(name, args, kwargs):
    if name in ("__getitem__", "__setitem__") and place_of(args[0]) != CARD:
        if any(place_of(index) == CARD and index.ndim for index in _tensors(args[1])):
            raise RuntimeError("indices should be on the same device as the indexed tensor")
    elif name not in _MAY_MIX and any(
        place_of(t) != CARD and t.ndim for t in _tensors((args, kwargs))
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


def _computed(function, args, kwargs, uses_card):
    """Calls the function on the CPU, and labels the memory that it allocates."""
    device, pins = kwargs.get("device"), kwargs.pop("pin_memory", False)
    to_card = uses_card if device is None else _is_card(device)
    result = function(*args, **kwargs | ({"device": "cpu"} if _is_card(device) else {}))
    if not (to_card or pins):
        return result
    with _unwatched():
        given = {
            t.untyped_storage()._cdata
            for t in _tensors((args, kwargs))
            if t.layout == torch.strided
        }
        new = [
            t
            for t in _tensors(result)
            if t.layout == torch.strided and t.untyped_storage()._cdata not in given
        ]
    if new and _capturing():
        raise RuntimeError(
            f"{function} allocates during a capture, which the stand-in cannot replay"
        )
    for tensor in new:
        _placed(tensor, CARD if to_card else PINNED)
    return result


class _Stream:
    synchronize = _synchronize

    def wait_stream(self, other):
        pass

    def record_event(self, event):
        return event


class _Event:
    def __init__(self, **options):
        pass

    def elapsed_time(self, other):
        return 1.0


class _Graph:
    def __init__(self):
        self.calls = []

    def replay(self):
        with torch.inference_mode():  # a real replay bypasses autograd's checks
            for call in self.calls:
                call()


@contextmanager
def _capture(graph, stream=None, capture_error_mode="global"):
    state.capture_modes.append(capture_error_mode)
    _here.graph = graph
    try:
        yield
    finally:
        _here.graph = None


def _register(address, size, flags):
    state.registered[address] = size
    return 0


def _install_kernels(trouble):
    from triton.runtime.interpreter import InterpretedFunction

    from tests import interpreter

    interpreter.mend()
    launch = InterpretedFunction.run

    def run(kernel, *arguments, **named):
        if any(place_of(each) is None for each in _tensors(arguments)):
            raise ValueError(f"{kernel.fn.__name__} is given pageable memory")
        _TROUBLES[trouble]()

        def now():
            with _one_kernel, _unwatched(), torch.inference_mode():
                if trouble != "wrong answers" or kernel.fn.__name__ != "attend":
                    launch(kernel, *arguments, **named)

        return _capturing().calls.append(now) if _capturing() else now()

    InterpretedFunction.run = run


def _fail_to_compile():
    raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")


def _fail_in_a_nested_kernel():
    quoted = "at 12:8:\n        row = row_of(chosen, ids)\n              ^"  # as Triton words it
    raise RuntimeError(quoted) from TypeError("the inner kernel's own error")


def _fault():
    state.has_faulted = True


_TROUBLES = {
    **dict.fromkeys([None, "wrong answers"], lambda: None),
    "no compiler": _fail_to_compile,
    "nested error": _fail_in_a_nested_kernel,
    "fault": _fault,
    "crash": os.abort,
}


def install(capability=(9, 0), trouble=None, triton=None, rocm=None):
    """`trouble` befalls every kernel. `triton` is another version for it to claim, or "absent"."""
    import torch_geometric  # noqa: F401  # it must not see a GPU as it loads
    import triton as real_triton

    from rgat_bench.importing.locality import sizes

    _install_kernels(trouble)
    sizes._DISPATCHERS += (__name__,)  # the stand-in counts as torch, and not as a user's code
    sizes._GENERATED_BY_PYG += (__name__,)
    isolation._BOOT = isolation._BOOT.replace(  # workers start Python afresh
        "_serve(int", f"import {__name__} as card; card.install_if_asked(); _serve(int"
    )
    if triton == "absent":
        sys.modules["triton"] = None
    elif triton:
        real_triton.__version__ = triton
    torch.version.hip, runtime = (
        rocm,
        SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=state.registered.pop),
    )
    properties = SimpleNamespace(multi_processor_count=1, total_memory=MEMORY)
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_device_capability=lambda *_: tuple(capability),
        get_device_name=lambda *_: NAME,
        get_device_properties=lambda *_: properties,
        mem_get_info=lambda *_: (MEMORY - state.cached_bytes, MEMORY),
        empty_cache=lambda: setattr(state, "cached_bytes", 0),
        max_memory_reserved=lambda *_: 1,
        set_per_process_memory_fraction=lambda *_: None,
        cudart=lambda: runtime,
        Stream=_Stream,
        current_stream=lambda *_: _Stream(),
        stream=lambda _: nullcontext(),
        synchronize=_synchronize,
        Event=_Event,
        CUDAGraph=_Graph,
        graph=_capture,
        is_current_stream_capturing=lambda: bool(_capturing()),
        _lazy_init=lambda: None,
    )
    run_thread = threading.Thread.run

    def run_with_the_card(thread):
        with _Card():
            run_thread(thread)

    threading.Thread.run = run_with_the_card
    _Card().__enter__()


def install_if_asked():
    if VARIABLE in os.environ:
        install(**json.loads(os.environ[VARIABLE]))
