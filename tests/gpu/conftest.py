from contextlib import nullcontext

import dask.config
import pytest

from distgpu.backend.select import count_gpus, get_backend
from tests.gpu.standin import interpreting

collect_ignore = ["planted.py"]  # it imports only beside CuPy or its stand-in


@pytest.fixture
def both():
    """Calls a function on the CPU backend, and on the GPU's kernels: interpreted if need be."""
    pytest.importorskip("triton")

    def call(function, *args, **kwargs):
        results = []
        for name in ("cpu", "gpu"):
            with dask.config.set({"distgpu.backend": name}):
                results.append(function(*args, **kwargs))
        return results

    with nullcontext() if count_gpus() else interpreting():
        get_backend("gpu")
        yield call
    get_backend.cache_clear()
