"""Which backend this process can run."""

import ctypes
from functools import cache
from importlib import import_module
from typing import cast

from distgpu.backend.arrays import on_gpu
from distgpu.backend.protocol import Array, Backend

_STUB_DRIVER, _NO_DEVICE = 34, 100

OR_THE_CPU = "or choose the CPU with DASK_DISTGPU__BACKEND=cpu."
DRIVER_CURE = f"See what nvidia-smi says, {OR_THE_CPU}"
INSTALL_CURE = (
    'Install distgpu with the extra for your driver (pip install ".[cuda13]" or ".[cuda12]"), '
    f"{OR_THE_CPU}"
)


class DeviceError(RuntimeError):
    """A GPU was found or asked for, and cannot be used."""

    @classmethod
    def with_cure(cls, reason: object) -> "DeviceError":
        return cls(f"The GPU backend cannot run here: {reason}. {INSTALL_CURE}")


def load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@cache
def count_gpus() -> int:
    """Ask the driver itself, so that a GPU is noticed even where CuPy is missing."""
    if (driver := load_driver()) is None:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _STUB_DRIVER, _NO_DEVICE):
        raise DeviceError(
            f"The NVIDIA driver failed to start, with CUDA error {status}. {DRIVER_CURE}"
        )
    return count.value


def resolve_backend(setting: str) -> str:
    """Turn `auto`, `gpu` or `cpu` into `gpu` or `cpu`."""
    if setting == "auto":
        return "gpu" if count_gpus() else "cpu"
    return setting


@cache
def get_backend(name: str) -> Backend:
    if name == "cpu":
        from distgpu.backend import cpu

        return cpu
    try:
        gpu = import_module("distgpu.backend.gpu")
        gpu.check_device()
    except (ImportError, RuntimeError) as error:
        reason = error if count_gpus() else "the driver finds no GPU"
        raise DeviceError.with_cure(reason) from error
    return cast(Backend, gpu)


def backend_holding(array: Array) -> Backend:
    return get_backend("gpu" if on_gpu(array) else "cpu")
