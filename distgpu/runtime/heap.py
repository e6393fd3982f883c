"""Let a job reuse the host memory that it frees.

Dask starts its workers with `MALLOC_TRIM_THRESHOLD_`. glibc then maps each array of 128 kiB anew,
and faulting in its pages can take longer than the arithmetic on it.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

KEPT_BYTES = 16 << 20
"""Smaller arrays come from a thread's heap, which keeps up to this much free at its end."""

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_USUAL_MMAP_THRESHOLD = 128 << 10
_raised = threading.Lock()


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Raise glibc's thresholds for a block, unless another has, or the user has chosen both."""
    trim = os.getenv("MALLOC_TRIM_THRESHOLD_", "")
    is_low = trim.isdecimal() and int(trim) < KEPT_BYTES
    applies = is_low and "MALLOC_MMAP_THRESHOLD_" not in os.environ
    if not (applies and platform.libc_ver()[0] == "glibc" and _raised.acquire(blocking=False)):
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        libc.mallopt(_TRIM_THRESHOLD, KEPT_BYTES)
        libc.mallopt(_MMAP_THRESHOLD, KEPT_BYTES)
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, int(trim))
        libc.mallopt(_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
        libc.malloc_trim(0)
        _raised.release()
