"""Make room on disk for a file that is to be mapped."""

import os
from typing import IO


def reserve(file: IO[bytes], size: int) -> None:
    """Otherwise a full disk would end the process, at a write to a mapped page."""
    file.truncate(size)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
