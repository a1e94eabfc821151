"""How the engine's loops are compiled."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from numba.core import codegen, compiler, registry, types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock

from bptt_engine.kernel_cache import KernelCache, revision

Function = TypeVar("Function", bound=Callable[..., Any])

# NaN means missing, so the flags that assume finite numbers stay off.
_OPTIONS: dict[str, Any] = {
    "nopython": True,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "arcp", "nsz", "reassoc"},
}


class _Function(registry.CPUDispatcher):
    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Numba would compile a function once more for each constant that it is called with."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


class _Kernel(_Function):
    _cache: KernelCache

    def compile(self, sig: Any) -> Any:
        with global_compiler_lock, self._cache.claims:
            collecting = gc.isenabled()
            gc.disable()  # The compiler's many objects set off collections that walk all of torch.
            try:
                return super().compile(sig)
            finally:
                if collecting:
                    gc.enable()


class _HelperCode(codegen.JITCodeLibrary):
    """Optimized and turned into machine code only within kernels. Numba would do both again at each level of calls."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(compiler.Compiler):
    def compile_extra(self, func: Any) -> Any:
        self.state.flags.no_compile = True
        self.state.library = _HelperCode(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)


class _Helper(_Function):
    def add_overload(self, cres: Any) -> None:
        """Callers look a function up by its entry point. A helper has none, so its code stands in."""
        self.targetctx.insert_user_function(cres.library, cres.fndesc, [cres.library])
        self.overloads[tuple(cres.signature.args)] = cres._replace(entry_point=cres.library)


def _revised(function: Function) -> Function:
    function.__qualname__ += f"_{revision(Path(function.__code__.co_filename))}"
    return function


def kernel(function: Function, **options: Any) -> Function:
    """Compile on first use, cached on disk; calls release the GIL."""
    compiled: Any = _Kernel(_revised(function), targetoptions=_OPTIONS | options)
    compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def callback(function: Callable[..., Any], signature: Any) -> CFunc:
    """Compile a C function now, cached on disk. Its `__qualname__` must tell its revisions and variants apart."""
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    compiled._cache = KernelCache(function)
    with global_compiler_lock, compiled._cache.claims:
        compiled.compile()
    return compiled


def exact(function: Function) -> Function:
    """For results that every machine must round alike."""
    return kernel(function, fastmath=False)


def per_row(function: Function) -> Function:
    """For functions that allocate nothing: counting references to their arrays would be most of their cost."""
    return kernel(function, _nrt=False)


def inner(function: Function, **options: Any) -> Function:
    """For functions that only kernels call. They are compiled and cached as part of those."""
    options = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True} | options
    return cast(Function, _Helper(_revised(function), targetoptions=options, pipeline_class=_HelperCompiler))


def inner_per_row(function: Function) -> Function:
    return inner(function, _nrt=False)


def inner_exactly(function: Function) -> Function:
    """For a large helper of an `exact` kernel. It would inherit a caller's inlining, and take minutes to compile."""
    return inner(function, _nrt=False, fastmath=False, forceinline=False)


def inlined(function: Function, **options: Any) -> Function:
    """For helpers of hot loops. They may not allocate, and so need not count references to their arrays."""
    return inner(function, forceinline=True, _nrt=False, **options)


def inlined_exactly(function: Function) -> Function:
    """For a helper that is inlined in several places, each of which must round alike."""
    return inlined(function, fastmath=False)
