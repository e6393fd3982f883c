"""Each column's largest magnitude and finest bit, which size the fixed-point sums."""

import numpy as np
import triton.language as tl

from distgpu.backend.arrays import to_host
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, form_of, load_rows, tile_slots
from distgpu.backend.gpu.transfer import asarray
from distgpu.backend.protocol import Array, NonFiniteError, Rows

PROGRAMS_A_MULTIPROCESSOR = 16


@Kernel
def _extent(
    out: tl.tensor,
    values: tl.tensor,
    units: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Magnitudes are compared as integers, which have atomics and never lose a NaN."""
    columns = tl.program_id(0) % FORM.chunks * FORM.lanes + tl.arange(0, FORM.lanes)
    largest = tl.full((FORM.lanes,), 0, FORM.bits)
    finest = tl.full((FORM.lanes,), INFINITY, FORM.real)
    for tile in range(tl.program_id(0) // FORM.chunks, tl.cdiv(count, FORM.tile_rows), stride):
        ids, _ = tile_slots(tile, count, FORM.tile_rows)
        whole = load_rows(values, units, ids, columns, FORM)
        if weights is not None:
            whole *= tl.load(weights + ids)[:, None]
        whole = tl.abs(whole)
        bits = whole.to(FORM.bits, bitcast=True)
        last_bit = whole - (bits & (bits - 1)).to(FORM.real, bitcast=True)
        largest = tl.maximum(largest, tl.max(bits, 0))
        finest = tl.minimum(finest, tl.min(tl.where(last_bit > 0, last_bit, INFINITY), 0))
    out, inside = out.to(tl.pointer_type(FORM.bits)) + columns, columns < FORM.width
    tl.atomic_max(out, largest, inside, sem="relaxed")
    tl.atomic_min(out + FORM.width, finest.to(FORM.bits, bitcast=True), inside, sem="relaxed")


def extent(rows: Rows, weights: Array | None) -> np.ndarray:
    form, count = form_of(rows), len(rows.values)
    out = asarray(np.repeat(np.array([[0], [np.inf]], rows.precision.dtype), form.width, axis=1))
    programs = PROGRAMS_A_MULTIPROCESSOR * current_card().multiprocessors
    stride = min(ceil_div(count, form.tile_rows), ceil_div(programs, form.chunks))
    _extent(
        stride * form.chunks,
        out,
        rows.values,
        rows.units,
        weights,
        count,
        stride,
        FORM=form,
        num_warps=2,
    )
    extents = to_host(out)
    if not np.isfinite(extents[0]).all():
        raise NonFiniteError
    return extents
