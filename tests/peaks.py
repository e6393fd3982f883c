"""The most memory that a block of code takes."""

import tracemalloc
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def measuring(backend="cpu"):
    """Yields a list that gets the peak: all that a new pool took from the GPU, or NumPy's.

    On the CPU, every thread of this process counts.
    """
    peak = []
    if backend == "gpu":
        import cupy

        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            yield peak
        peak.append(pool.total_bytes())
        return
    tracemalloc.start()
    try:
        # pathlib interns names, and Python's table of them takes megabytes whenever it is rebuilt.
        with patch("sys.intern", str):
            yield peak
        peak.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
