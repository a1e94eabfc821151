"""How kernels are compiled and cached, and how they name memory.

Kernels take plain integers. A *position* is an address counted in floats, so `position + 3` is three floats on.
That makes a call cost a fraction of what unpacking arrays does, and leaves checking shapes to the Python callers.
"""

from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from bptt_engine import jit
from bptt_engine.kernel_cache import revision

INT = ir.IntType(64)

_REVISION = revision(Path(__file__).parent)

_routines: list[Any] = []  # Their addresses are in use until the process ends.


def position(tensor: Tensor) -> int:
    """Where a float32 tensor on the CPU starts."""
    return tensor.data_ptr() >> 2


def positions(*tensors: Tensor | None) -> list[int]:
    """Kernels take 0 for an absent tensor."""
    return [0 if tensor is None else tensor.data_ptr() >> 2 for tensor in tensors]


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, cached on disk; calls release the GIL."""
    function.__qualname__ += f"_{_REVISION}"
    return jit.kernel(function, fastmath=False)


def routine(function: Callable[..., None], variant: str = "", **names: Any) -> int:
    """Compile a function of integers now, cached on disk, and return its address. Kernels call that, not a copy.

    `names` become its globals, and `variant` must tell them apart. A closure would defeat numba's cache.
    """
    bound = FunctionType(function.__code__, function.__globals__ | names)
    bound.__qualname__ += f"_{variant}_{_REVISION}"
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    _routines.append(compiled := jit.callback(bound, signature))
    return cast(int, compiled.address)


def inlined(emit: Callable[..., None]) -> Any:
    """Make `emit(builder, *integers)`, which writes LLVM instructions, callable from kernels as `emit(*integers)`."""

    def declare(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            emit(builder, *(builder.extract_value(values[0], index) for index in range(len(arguments))))
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types([types.int64] * len(arguments))), generate

    declare.__name__ = emit.__name__
    return intrinsic(declare)


@inlined
def call(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
    """Call the `routine` at an address."""
    kind = ir.FunctionType(ir.VoidType(), [INT] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)
