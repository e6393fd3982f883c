"""The types that rows are stored in, and the two that distances are computed in."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

STORED_TYPES = frozenset(
    map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int8, np.uint8))
)

MAX_WIDTH = 1 << 16
"""The error bounds of the screens are worked out for rows up to this wide."""

SUM_LANES = 128
"""A reference sum deals its terms to this many compensated sums, and adds those as a tree."""


@dataclass(frozen=True)
class Precision:
    """A floating-point type, with what the reference distance needs to know of it."""

    name: str
    dtype: np.dtype = field(compare=False)
    largest: float = field(compare=False)
    tiny: float = field(compare=False)
    """A smaller sum of squares may have lost digits to underflow, and is taken again..."""
    boost: float = field(compare=False)
    """...with its terms scaled by this power of two, or by its inverse after an overflow."""
    error: float = field(compare=False)
    """Twice the worst relative error of a reference sum, its finish included."""


FLOAT32 = Precision("float32", np.dtype("f4"), 2.0**127, 2.0**-90, 2.0**100, 2.0**-19)
FLOAT64 = Precision("float64", np.dtype("f8"), 2.0**1023, 2.0**-900, 2.0**700, 2.0**-48)


def precision_for(*stored: np.dtype) -> Precision:
    """Float64 stays float64, and the other stored types give float32."""
    return FLOAT64 if FLOAT64.dtype in stored else FLOAT32


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def sum_lanes(width: int) -> int:
    return min(SUM_LANES, power_of_two(width))
