"""Distances between sets, from a product that counts what each pair has in common."""

import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import jitted
from distgpu.backend.gpu.ending import finished
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.pairwise import pairwise
from distgpu.backend.metrics import INNER_PRODUCT, Terms
from distgpu.backend.protocol import Array, Rows

TILE = tl.constexpr(1024)


@triton.jit
def _total(
    both: tl.tensor, x_size: tl.tensor, y_size: tl.tensor, width: tl.tensor, TERM: tl.constexpr
) -> tl.tensor:
    no, yes = tl.full((1,), 0, both.dtype), tl.full((1,), 1, both.dtype)
    neither = width.to(both.dtype) - x_size - y_size + both
    alone = (x_size - both) * TERM(yes, no) + (y_size - both) * TERM(no, yes)
    return both * TERM(yes, yes) + alone + neither * TERM(no, no)


@Kernel
def _from_overlaps(
    out: tl.tensor,
    x_sizes: tl.tensor,
    y_sizes: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    TERM: tl.constexpr,
    DIVISOR: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    first, slots = tl.cast(tl.program_id(0), tl.int64) * TILE, tl.arange(0, TILE)
    exists, columns = slots < count * length - first, (first % length + slots).to(tl.uint32)
    both = tl.load(out + first + slots, exists)
    x_size = tl.load(x_sizes + first // length + columns // length.to(tl.uint32), exists)
    y_size, divisors = tl.load(y_sizes + columns % length.to(tl.uint32)), None
    if DIVISOR is not None:
        divisors = _total(both, x_size, y_size, width, DIVISOR)
    sums = _total(both, x_size, y_size, width, TERM)
    tl.store(out + first + slots, finished(sums, divisors, width, MEAN, False), exists)


def from_overlaps(rows: Rows, others: Rows, terms: Terms) -> Array:
    """Every sum is a small whole number, and so exact."""
    out = pairwise(rows, others, INNER_PRODUCT, None)
    _from_overlaps(
        ceil_div(out.size, TILE.value),
        *(out, *(side.values.sum(1, out.dtype) for side in (rows, others))),
        *(*out.shape, rows.values.shape[1]),
        TERM=jitted(terms.term),
        DIVISOR=terms.divisor and jitted(terms.divisor),
        MEAN=terms.mean,
    )
    return out
