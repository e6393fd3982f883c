"""Find NaN and infinity."""

import numpy as np

from distgpu.backend.cpu.device import blocks
from distgpu.backend.protocol import NonFiniteError, Rows


def find_non_finite(values: np.ndarray) -> int | None:
    for start, stop in blocks(values.size, 1):
        if not (is_finite := np.isfinite(values.reshape(-1)[start:stop])).all():
            return start + int(is_finite.argmin())
    return None


def require_finite(*sides: Rows) -> None:
    if any(find_non_finite(side.values) is not None for side in sides):
        raise NonFiniteError
