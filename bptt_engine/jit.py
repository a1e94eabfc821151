"""How the engine's loops are compiled."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# NaN means missing, so the flags that assume finite numbers stay off.
_OPTIONS: dict[str, Any] = {
    "cache": True,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "arcp", "nsz", "reassoc"},
}


@cache
def revision(folder: Path) -> str:
    """Numba's cache notices edits to a function's own file only, and kernels use code from their neighbours."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()[:10]


def kernel(function: Function, **options: Any) -> Function:
    function.__qualname__ += f"_{revision(Path(function.__code__.co_filename).parent)}"
    return cast(Function, numba.njit(**_OPTIONS | options)(function))


def exact(function: Function) -> Function:
    """For results that every machine must round alike."""
    return kernel(function, fastmath=False)


def per_row(function: Function) -> Function:
    """For functions that allocate nothing: counting references to their arrays would be most of their cost."""
    return kernel(function, _nrt=False)


def inlined(function: Function, **options: Any) -> Function:
    """For helpers of hot loops. They may not allocate, and so need not count references to their arrays."""
    return kernel(function, forceinline=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)


def inlined_exactly(function: Function) -> Function:
    """For a helper that is inlined in several places, each of which must round alike."""
    return inlined(function, fastmath=False)
