"""The one way that the engine's loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# NaN means missing, so the flags that assume finite numbers stay off.
_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"contract", "arcp", "nsz", "reassoc"}}


def kernel(function: Function) -> Function:
    return numba.njit(**_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """For helpers of hot loops: a real call would count references to each array that it is passed."""
    return numba.njit(**_OPTIONS, forceinline=True)(function)
