"""Check the card, and the tools that compile for it. None of them is a C compiler."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import triton
from triton.backends.nvidia.compiler import get_ptxas

from distgpu.backend.arrays import to_host
from distgpu.backend.findings import Finding, Verdict, attempt
from distgpu.backend.gpu import xp as cp
from distgpu.backend.gpu.device import check_device, current_card
from distgpu.backend.gpu.product import product
from distgpu.backend.select import INSTALL_CURE, OR_THE_CPU


def check_tools(driver_cuda: int, reinstall: str) -> Iterator[Finding]:
    """The caller stops at a fault, so each check may count on those before it."""
    yield attempt("GPU", _card, f"Pick a newer card with CUDA_VISIBLE_DEVICES, {OR_THE_CPU}")
    yield _assembler(driver_cuda)
    yield attempt("cache", _cache, "Set TRITON_CACHE_DIR to a folder that you can write.")
    yield attempt("NVRTC", _nvrtc, f"Check that CUPY_CACHE_DIR can be written. {reinstall}")
    yield attempt("cuBLAS", _cublas, reinstall)


def _card() -> str:
    check_device()
    card = current_card()
    return f"{card.name}, compute capability {card.architecture / 10}"


def _assembler(driver_cuda: int) -> Finding:
    if triton.knobs.runtime.interpret:
        cure = "Unset TRITON_INTERPRET."
        return Finding("compiler", "Triton is set to interpret kernels", Verdict.FAULT, cure)
    found = attempt(
        "compiler", lambda: get_ptxas(current_card().architecture).version, INSTALL_CURE
    )
    if found.verdict is not Verdict.OK:
        return found
    text = f"Triton's ptxas {found.text}"
    if int(found.text.partition(".")[0]) <= driver_cuda:
        return Finding("compiler", text)
    return Finding(
        "compiler",
        f"{text} makes code for a newer CUDA than the driver's {driver_cuda}",
        Verdict.WARNING,
        'Upgrade the driver, or run pip install "triton==3.6.*", whose ptxas is for CUDA 12.',
    )


def _cache() -> str:
    folder = Path(triton.knobs.cache.dir)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder):
        return str(folder)


def _nvrtc() -> str:
    """CuPy compiles its own kernels, which takes NVRTC and CUDA's headers."""
    if int((cp.arange(4) * 2).sum()) != 12:
        raise ArithmeticError("CuPy's own kernels give a wrong sum")
    return "{}.{}".format(*cp.cuda.nvrtc.getVersion())


def _cublas() -> str:
    ones = cp.asarray(np.ones((16, 16), np.float16))
    if (to_host(product(ones, ones)) != 16).any():
        raise ArithmeticError("a matrix product is wrong")
    return "multiplies correctly"
