"""Asks the system which of Arm's optional instructions this CPU has. LLVM does not list them."""

import ctypes
import platform
import sys
from functools import cache

_HWCAP, _HWCAP2 = 16, 26
_LINUX_BITS = {"dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13), "bf16": (_HWCAP2, 14)}
_MACOS_NAMES = {"dotprod": "FEAT_DotProd", "i8mm": "FEAT_I8MM", "bf16": "FEAT_BF16"}


@cache
def arm_features() -> set[str]:
    """Names them as LLVM does. It is empty on any other CPU."""
    if platform.machine() not in ("aarch64", "arm64"):
        return set()
    has = _macos_has if sys.platform == "darwin" else _linux_has
    return {"neon", *filter(has, _LINUX_BITS)}


def _linux_has(feature: str) -> bool:
    word, bit = _LINUX_BITS[feature]
    return bool(ctypes.CDLL(None).getauxval(word) >> bit & 1)


def _macos_has(feature: str) -> bool:
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    name = f"hw.optional.arm.{_MACOS_NAMES[feature]}".encode()
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, 0)
    return bool(value.value)
