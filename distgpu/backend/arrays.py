"""Arrays on the host and on a GPU, for code that may run where CuPy is missing."""

from typing import Any

import numpy as np

_DLPACK_CUDA_DEVICES = (2, 13)  # device and managed memory


def on_gpu(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    return hasattr(array, "__cuda_array_interface__")


def to_gpu(array: Any) -> Any:
    """As a CuPy array, without a copy if it is on a GPU already."""
    import cupy

    if isinstance(array, cupy.ndarray):
        return array
    if on_gpu(array) and hasattr(array, "__dlpack__"):
        return cupy.from_dlpack(array)
    return cupy.asarray(array)


def to_host(array: Any) -> np.ndarray:
    """A NumPy or CuPy array as a NumPy array."""
    return array.get() if hasattr(array, "get") else np.asarray(array)
