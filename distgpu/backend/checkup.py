"""Check what this process's backend needs, from the driver up to a kernel's answer."""

import ctypes
from collections.abc import Iterator
from functools import partial
from importlib import import_module

import numpy as np

from distgpu.backend import select
from distgpu.backend.arrays import to_host
from distgpu.backend.findings import Finding, Verdict, attempt, describe_error
from distgpu.backend.metrics import SQEUCLIDEAN
from distgpu.backend.precision import FLOAT32
from distgpu.backend.select import DRIVER_CURE, INSTALL_CURE, OR_THE_CPU, DeviceError

ROWS, CENTRES, WIDTH = 2000, 300, 64
OLDEST_CUDA, NEWEST_CUDA = 12, 13

_SHOW_A_GPU = (
    "To use a GPU, install NVIDIA's driver, check CUDA_VISIBLE_DEVICES, and ask Docker (--gpus), "
    "SLURM (--gpus-per-node) or Kubernetes (nvidia.com/gpu) for one"
)
_KERNEL_CURES = {
    "cpu": "Set NUMBA_CACHE_DIR to a folder that you can write, or reinstall numba and numpy.",
    "gpu": f"Cure any warning above, and look for a full or failing card. {DRIVER_CURE}",
}


def check_backend(setting: str) -> Iterator[Finding]:
    """Ends at the first fault, which would only cause more."""
    for finding in _findings(setting):
        yield finding
        if finding.verdict is Verdict.FAULT:
            return


def _findings(setting: str) -> Iterator[Finding]:
    yield _check_driver(setting)
    backend = select.resolve_backend(setting)
    if backend == "gpu":
        yield from _check_gpu()
    else:
        yield attempt("compiler", lambda: f"Numba {_version_of('numba')}", _KERNEL_CURES["cpu"])
    yield attempt("kernel", partial(_run_kernels, backend), _KERNEL_CURES[backend])


def _check_gpu() -> Iterator[Finding]:
    cuda = driver_version()[0]
    if cuda < OLDEST_CUDA:
        cure = f"Install an NVIDIA driver for CUDA {OLDEST_CUDA} or later, {OR_THE_CPU}"
        yield Finding("driver", f"it runs only CUDA {cuda}", Verdict.FAULT, cure)
    extra = f"cuda{min(cuda, NEWEST_CUDA)}"
    reinstall = f'Uninstall any cupy package and run pip install ".[{extra}]", {OR_THE_CPU}'
    yield attempt("CuPy", partial(_cupy, cuda), reinstall)
    yield attempt("Triton", partial(_version_of, "triton"), INSTALL_CURE)
    # Importing the kernels opens a context too, and would blame the installation.
    yield attempt("memory", _open_context, f"The card may be full or reserved. {DRIVER_CURE}")
    try:
        tools = import_module("distgpu.backend.gpu.checkup")
    except Exception as error:
        yield Finding("kernel", describe_error(error), Verdict.FAULT, INSTALL_CURE)
    else:
        yield from tools.check_tools(cuda, reinstall)


def _check_driver(setting: str) -> Finding:
    if setting == "cpu":
        return Finding("driver", "not used, since distgpu.backend is cpu")
    try:
        count = select.count_gpus()
    except DeviceError as error:
        text = str(error).removesuffix(f". {DRIVER_CURE}")
        return Finding("driver", text, Verdict.FAULT, DRIVER_CURE)
    if count:
        return Finding("driver", "CUDA {}.{}, with {} GPU(s)".format(*driver_version(), count))
    text = "it finds no GPU" if select.load_driver() else "none is installed"
    verdict = Verdict.FAULT if setting == "gpu" else Verdict.WARNING
    effect = "but distgpu.backend is gpu" if setting == "gpu" else "so jobs run on the CPU"
    return Finding("driver", f"{text}, {effect}", verdict, f"{_SHOW_A_GPU}, {OR_THE_CPU}")


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver can run."""
    version = ctypes.c_int()
    if driver := select.load_driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _version_of(module: str) -> str:
    return import_module(module).__version__


def _cupy(driver_cuda: int) -> str:
    import cupy

    cuda = cupy.cuda.runtime.runtimeGetVersion() // 1000
    if cuda > driver_cuda:
        raise RuntimeError(f"it is built for CUDA {cuda}, and the driver runs {driver_cuda}")
    return f"{cupy.__version__}, for CUDA {cuda}"


def _open_context() -> str:
    import cupy

    return f"{cupy.cuda.runtime.memGetInfo()[1] / 2**30:.0f} GiB"


def _run_kernels(name: str) -> str:
    """Rows of small whole numbers have exact distances, so every bit must match NumPy's."""
    backend = select.get_backend(name)
    values = np.random.default_rng(0).integers(-8, 9, (ROWS + CENTRES, WIDTH))
    x, y = values[:ROWS], values[ROWS:]
    truth = np.square(x).sum(1)[:, None] - 2 * x @ y.T + np.square(y).sum(1)
    rows, centres = (
        backend.prepare(backend.asarray(part.astype(np.float32)), SQEUCLIDEAN, FLOAT32)
        for part in (x, y)
    )
    distances, labels = map(to_host, backend.nearest(rows, centres, SQEUCLIDEAN, "fused"))
    if wrong := np.count_nonzero((distances != truth.min(1)) | (labels != truth.argmin(1))):
        raise ArithmeticError(f"{wrong:,} of {ROWS:,} nearest centres differ from NumPy's")
    return f"{ROWS:,} nearest centres found on the {name.upper()} match NumPy's, bit for bit"
