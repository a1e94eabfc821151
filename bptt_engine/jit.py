"""How the engine's loops are compiled."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.ccallback import CFunc

from bptt_engine.kernel_cache import KernelCache, revision

Function = TypeVar("Function", bound=Callable[..., Any])

# NaN means missing, so the flags that assume finite numbers stay off.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "arcp", "nsz", "reassoc"},
}


def kernel(function: Function, **options: Any) -> Function:
    """Compile on first use, cached on disk; calls release the GIL."""
    function.__qualname__ += f"_{revision(Path(function.__code__.co_filename))}"
    compiled: Any = numba.njit(**_OPTIONS | options)(function)
    compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def callback(function: Callable[..., Any], signature: Any) -> CFunc:
    """Compile a C function now, cached on disk. Its `__qualname__` must tell its revisions and variants apart."""
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    compiled._cache = KernelCache(function)
    compiled.compile()
    return compiled


def exact(function: Function) -> Function:
    """For results that every machine must round alike."""
    return kernel(function, fastmath=False)


def per_row(function: Function) -> Function:
    """For functions that allocate nothing: counting references to their arrays would be most of their cost."""
    return kernel(function, _nrt=False)


def inner(function: Function, **options: Any) -> Function:
    """For functions that only kernels call. Without a way in from Python they compile much faster."""
    return kernel(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)


def merged(function: Function) -> Function:
    """For a large function with one caller. Compiled apart, all that it calls would be optimized once more."""
    return inner(function, inline="always")


def inner_per_row(function: Function) -> Function:
    return inner(function, _nrt=False)


def inlined(function: Function, **options: Any) -> Function:
    """For helpers of hot loops. They may not allocate, and so need not count references to their arrays."""
    return kernel(function, forceinline=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)


def inlined_exactly(function: Function) -> Function:
    """For a helper that is inlined in several places, each of which must round alike."""
    return inlined(function, fastmath=False)
