"""Runs the real GPU backend without a GPU: NumPy stands in for CuPy, and Triton interprets."""

import importlib
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import scipy.fft

card = {"name": b"stand-in", "major": 9, "minor": 0, "multiProcessorCount": 2}


def _poisoned(shape, dtype):
    """NaN or -1 in every element, so that reading what nothing wrote shows."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xFF
    return array


def import_backend():
    """The stand-in is only there during the import, so that Dask never takes it for CuPy."""
    if "distgpu.backend.gpu" not in sys.modules:
        cupy = ModuleType("cupy")
        cupy.__getattr__ = lambda name: getattr(np, name)
        cupy.empty = _poisoned
        cupy.empty_like = lambda array: _poisoned(array.shape, array.dtype)
        cupy.cuda = SimpleNamespace(
            runtime=SimpleNamespace(
                getDevice=lambda: (card["major"], card["minor"]),
                getDeviceProperties=lambda device: card,
                free=lambda pointer: None,
                memGetInfo=lambda: (1 << 34, 1 << 34),
            ),
            PinnedMemoryPool=mock.Mock,
            get_allocator=lambda: None,
            get_current_stream=lambda: SimpleNamespace(
                synchronize=lambda: None, record=lambda event: None
            ),
            Event=lambda **options: None,
        )
        sys.modules["cupy"] = cupy
        try:
            importlib.import_module("distgpu.backend.gpu")
        finally:
            del sys.modules["cupy"]
    return sys.modules["distgpu.backend.gpu"]


def with_savings(patch, movers=True, shortlists=True):
    """Turn on or off, whatever the number of centres, what k-means does to skip rows."""
    patch("distgpu.backend.gpu.tracker.SKIPPING_PRODUCTS", 0)
    patch("distgpu.kmeans.assignment.MOVER_CLUSTERS", 0 if movers else sys.maxsize)
    patch("distgpu.backend.gpu.tracker.SHORTLIST_CENTRES", 0 if shortlists else sys.maxsize)


def _pointer(array):
    assert array.flags.c_contiguous
    return SimpleNamespace(data_ptr=lambda: array.ctypes.data, dtype=array.dtype.name)


def _kind(argument):
    if isinstance(argument, np.ndarray):
        return argument.dtype, True
    return None if argument is None else type(argument)


def _library_product(x, y):
    return np.matmul(x, y.T, dtype=np.int32 if x.dtype == np.int8 else np.float32)


@contextmanager
def interpreting(architecture=90):
    """Yields a list that collects each launch as (kernel, kinds of arguments, constants)."""
    import triton.language as tl
    from triton.runtime import interpreter

    backend, launches, scopes = import_backend(), [], {}

    def launch(kernel, programs, *args, **constants):
        launches.append((kernel, list(map(_kind, args)), constants))
        if backend.launch._thread.compiling_only:
            return
        scopes.clear()
        with np.errstate(all="ignore"):
            kernel.source[programs,](*map(argument, args), **constants)

    def patch_once(function, patch_lang=interpreter._patch_lang):
        """The interpreter patches the whole language again at each call inside a kernel."""
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_lang(function)
        return scopes[function.__module__]

    def argument(value):
        if isinstance(value, int):
            return tl.tensor(interpreter.TensorHandle(np.array([value]), tl.int64), tl.int64)
        return value if value is None else _pointer(value)

    def widened(operand):
        """The interpreter keeps bfloat16 as its bits, and would multiply those."""
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        values = operand.data.view(ml_dtypes.bfloat16).astype(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    def dot(builder, a, b, *rest, create_dot=interpreter.InterpreterBuilder.create_dot):
        return create_dot(builder, widened(a), widened(b), *rest)

    def fma(builder, x, y, z):
        """The interpreter rounds the product."""
        exact = x.data.astype(float) * y.data + z.data
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    def binary(builder, a, b, operation, binary_op=interpreter.InterpreterBuilder.binary_op):
        """The interpreter gives a comparison its operands' type, which breaks a scalar mask."""
        result = binary_op(builder, a, b, operation)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    executor = interpreter.GridExecutor
    unchecked = interpreter.InterpreterOptions(sanitize_overflow=False)
    with (
        mock.patch.dict(card, major=architecture // 10, minor=architecture % 10),
        mock.patch("distgpu.backend.gpu.launch.Kernel.__call__", launch),
        mock.patch("distgpu.backend.gpu.screen.product", _library_product),
        mock.patch("distgpu.backend.gpu.tsne.fft", lambda: scipy.fft),
        mock.patch("distgpu.backend.gpu.screen._prefetch", lambda pointers: None),
        mock.patch("distgpu.backend.gpu.sift._store_in_place", lambda *args: tl.store(*args)),
        mock.patch("triton.language.extra.libdevice.fast_dividef", lambda x, y: x / y),
        mock.patch("triton.language.extra.libdevice.copysign", lambda x, y: tl.where(y < 0, -x, x)),
        mock.patch("triton.language.extra.libdevice.fast_log2f", lambda x: tl.log2(x)),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", dot),
        mock.patch.object(interpreter.InterpreterBuilder, "create_fma", fma),
        mock.patch.object(interpreter.InterpreterBuilder, "binary_op", binary),
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        # It works out checks that only Triton's debug mode then makes.
        mock.patch.object(interpreter.interpreter_builder, "options", unchecked),
        mock.patch.object(executor, "_init_args_hst", lambda self, args, named: (args, named)),
        mock.patch.object(executor, "_restore_args_dev", lambda *args: None),
    ):
        yield launches
