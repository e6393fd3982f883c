"""Check what a Dataset is indexed with, and turn it into picks."""

from itertools import pairwise
from typing import Any

import numpy as np

from distgpu.formats.selected import Listed, Masked
from distgpu.runtime.computing import computed
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.per_row import in_chunks, per_row

_FORMS = "A Dataset takes a slice, a mask with a value for each row, or a list of row numbers"


def picks_of(given: Any, rows: range) -> Listed | Masked:
    """The picks among `rows`, a Dataset's range in its source. A lazy mask is fetched as bits."""
    if isinstance(given, slice):
        return Listed(rows[given])
    if isinstance(given, range) and given and min(given[0], given[-1]) >= 0:
        _require_within(max(given[0], given[-1]), len(rows))
        return Listed(range(given.start + rows.start, given.stop + rows.start, given.step))
    if isinstance(given, tuple):
        raise ValueError(f"{_FORMS}. Choose columns with distgpu.open's `column`.")
    chosen = per_row(given, "The selection")
    if not chosen.ndim and chosen.dtype.kind in "iu":
        raise ValueError(f"{_FORMS}. For values, use numpy.asarray, as on X[7:8] or X.ids.")
    if chosen.ndim != 1 or (chosen.dtype.kind not in "biu" and chosen.shape != (0,)):
        raise ValueError(f"{_FORMS}, not {chosen.dtype} of shape {chosen.shape}.")
    if chosen.dtype.kind == "b":
        if chosen.shape[0] != len(rows):
            raise ValueError(
                f"The mask has {chosen.shape[0]:,} values, and the Dataset {len(rows):,} rows. "
                "Give one for each row."
            )
        return Masked(_bits(chosen), rows.start)
    numbers = _unmasked(
        chosen if isinstance(chosen, np.ndarray) else computed(_lazy(chosen), "the selection")
    )
    if isinstance(chosen, Dataset) and len(numbers):
        _require_row_numbers(numbers, len(rows))
    for end in (numbers.min(), numbers.max()) if len(numbers) else ():
        _require_within(int(end), len(rows))
    numbers = numbers.astype(np.int64)
    numbers[numbers < 0] += len(rows)
    numbers += rows.start
    return Listed(numbers)


def _lazy(array: Any) -> Any:
    return array.to_dask() if isinstance(array, Dataset) else array


def _require_row_numbers(stored: np.ndarray, n_rows: int) -> None:
    """In a file, -1 means no row, and a 0 or 1 for each row is a mask."""
    if (least := stored.min()) < 0:
        raise ValueError(
            f"The selection has {least:,} in row {stored.argmin():,}, which is no row's number. "
            "Leave it out."
        )
    if len(stored) == n_rows > 2 and stored.max() <= 1:
        raise ValueError(
            "The selection has a 0 or a 1 for each row, which as row numbers would repeat the "
            "first two rows. Store a mask as booleans."
        )


def _require_within(number: int, n_rows: int) -> None:
    if not -n_rows <= number < n_rows:
        raise ValueError(f"There is no row {number:,} in a Dataset of {n_rows:,} rows.")


def _unmasked(values: np.ndarray) -> np.ndarray:
    if np.ma.is_masked(values):
        raise ValueError("The selection has masked values. Fill them in or leave them out.")
    return np.asarray(values)


def _packed(mask: np.ndarray) -> np.ndarray:
    return np.packbits(_unmasked(mask))


def _bits(mask: Any) -> np.ndarray:
    if isinstance(mask, np.ndarray):
        return _packed(mask)
    if not (n_rows := mask.shape[0]):
        return np.empty(0, np.uint8)
    mask = _lazy(mask)
    ends = {min(end + -end % 8, n_rows) for end in np.cumsum(mask.chunks[0]).tolist()}
    runs = [range(*own) for own in pairwise(sorted({0, *ends}))]
    sizes = tuple(-(-len(run) // 8) for run in runs)
    bits = in_chunks(mask, runs).map_blocks(_packed, chunks=(sizes,), meta=np.empty(0, np.uint8))
    return computed(bits, "the mask")
