"""Compile kernels with Triton, and launch them with CuPy.

Triton's own launcher needs a C compiler and in some versions torch. Launching its machine code
directly needs neither, and follows CuPy's current stream.
"""

import threading
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from struct import Struct
from typing import Any, NamedTuple

import cupy as cp
import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import triton_key

from distgpu.backend.arrays import to_host
from distgpu.backend.gpu.device import bind_context, current_card
from distgpu.backend.gpu.transfer import download_after

WARP, ALIGNMENT = 32, 16
SCRATCH_POINTERS = (0, 0)
"""Triton appends two parameters to each kernel, for scratch memory that ours do not use."""

_OPTIONS = ("num_warps", "num_stages", "maxnreg")
_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_compilers = ThreadPoolExecutor(8, "distgpu-compile")


class _Loaded(NamedTuple):
    function: Any
    threads: int
    shared_bytes: int
    layout: Struct


class _Thread(threading.local):
    """A thread's slots for kernel parameters, and the table of their addresses that CUDA reads."""

    SLOTS = 32
    compiling_only = False

    def __init__(self) -> None:
        bind_context()
        self.values = array("q", [0] * self.SLOTS)
        first = self.values.buffer_info()[0]
        self._addresses = array("Q", range(first, first + 8 * self.SLOTS, 8))
        self.table = self._addresses.buffer_info()[0]


_thread = _Thread()


def _kind(arg: Any) -> Any:
    if arg is None or type(arg) is int:
        return None if arg is None else int
    return arg.dtype, arg.data.ptr % ALIGNMENT == 0


def _pointer_type(dtype: np.dtype) -> str:
    kind = "bf" if dtype.name == "bfloat16" else {"f": "fp", "i": "i", "u": "u"}[dtype.kind]
    return f"*{kind}{dtype.itemsize * 8}"


class Kernel:
    """Decorates a Triton function, which is then called as `kernel(programs, *args, **constants)`.

    An argument is a contiguous array, an int (an int64 in the kernel) or None. Constants are the
    function's `constexpr` parameters and Triton's options. Each set of types and constants is
    compiled once, so no constant may depend on the number of rows.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.source = triton.jit(function)
        self._loaded: dict[tuple[Any, ...], _Loaded] = {}
        self._compiled: dict[tuple[Any, ...], Future[Any]] = {}

    def __call__(self, programs: int, *args: Any, **constants: Any) -> None:
        # A small call is all launches, so this loop builds no object for an argument.
        key: list[Any] = [cp.cuda.runtime.getDevice(), *constants.values()]
        values = []
        for arg in args:
            if type(arg) is int:
                key.append(0)
                values.append(arg)
            elif arg is None:
                key.append(None)
            else:
                address = arg.data.ptr
                key.append(-arg.dtype.num if address % ALIGNMENT else arg.dtype.num)
                values.append(address)
        loaded = self._loaded.get(tuple(key))
        if _thread.compiling_only:
            self._compiling(tuple(key), args, constants)
            return
        if loaded is None:
            compiled = self._compiling(tuple(key), args, constants).result()
            loaded = self._loaded[tuple(key)] = _load(compiled, args)
        if programs:
            function, threads, shared, layout = loaded
            layout.pack_into(_thread.values, 0, *values, *SCRATCH_POINTERS)
            stream = cp.cuda.get_current_stream().ptr
            cp.cuda.driver.launchKernel(
                function.ptr, programs, 1, 1, threads, 1, 1, shared, stream, _thread.table, 0
            )

    def compile(self, architecture: int, kinds: list[Any], constants: dict[str, Any]) -> Any:
        """Needs no GPU. A kind is None, `int`, or an array's type and whether it is aligned."""
        constants = dict(constants)
        options = {name: constants.pop(name) for name in _OPTIONS if name in constants}
        signature, hints = dict.fromkeys(self.source.arg_names, "constexpr"), {}
        for index, (name, kind) in enumerate(zip(signature, kinds, strict=False)):
            if kind is None:
                constants[name] = None
            elif kind is int:
                signature[name] = "i64"
            else:
                signature[name] = _pointer_type(kind[0])
                hints[index,] = [["tt.divisibility", ALIGNMENT]] if kind[1] else []
        source = ASTSource(self.source, signature, constants, hints)
        # A fused multiply-add would round differently from the CPU backend.
        options["enable_fp_fusion"] = False
        return triton.compile(source, GPUTarget("cuda", architecture, WARP), options)

    def _compiling(
        self, key: tuple[Any, ...], args: tuple[Any, ...], constants: dict[str, Any]
    ) -> Future[Any]:
        if key not in self._compiled:
            job = current_card().architecture, list(map(_kind, args)), constants
            self._compiled[key] = _compilers.submit(self.compile, *job)
        return self._compiled[key]


def _load(compiled: Any, args: tuple[Any, ...]) -> _Loaded:
    bind_context()
    module, facts = cp.cuda.Module(), compiled.metadata
    module.load(compiled.asm["cubin"])
    function = module.get_function(facts.name)
    cp.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_BYTES, facts.shared)
    layout = Struct(f"{sum(arg is not None for arg in args) + len(SCRATCH_POINTERS)}q")
    return _Loaded(function, facts.num_warps * WARP, facts.shared, layout)


@contextmanager
def compiling_only() -> Iterator[None]:
    """In this block, calling a kernel starts compiling it and runs nothing."""
    triton_key()  # hashes all of Triton, which each compiling thread would otherwise do at once
    _thread.compiling_only = True
    try:
        yield
    finally:
        _thread.compiling_only = False


def read_counter(counters: Any, place: Any, after: Any = None) -> int:
    """Wait for the kernels, or for a moment, and read a count. Kernels that did not run count 0."""
    if _thread.compiling_only:
        return 0
    return int((download_after(counters, after) if after else to_host(counters))[place.value])


def warp_programs(most_items: int) -> int:
    """How many small programs share a list whose true length only the device knows."""
    return min(most_items, 128 * current_card().multiprocessors)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)
