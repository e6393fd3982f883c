"""The nearest word in each subspace, in the order of operations that the CPU backend defines."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import as_bits, from_bits
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, tile_slots
from distgpu.backend.inverted import Codebooks
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array

TILE_ROWS, GROUP = tl.constexpr(1024), tl.constexpr(8)
"""A thread compares eight rows with a group of words at a time."""
TURNED_ROWS, TURNED_SLOTS = tl.constexpr(64), tl.constexpr(64)
MOST_UNROLLED, MOST_RECHECKED = tl.constexpr(8), tl.constexpr(32)
UNDERFLOW = tl.constexpr(2.0**-100)
"""It covers what products lose near 0."""
BATCH_VALUES = 1 << 26


@Kernel
def _turn(
    out: tl.tensor,
    values: tl.tensor,
    centres: tl.tensor,
    labels: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    SUBSPACES: tl.constexpr,
) -> None:
    """Scaled residuals by tile, slot and row. Each subspace has as many slots, padded with 0."""
    DEPTH: tl.constexpr = (WIDTH + SUBSPACES - 1) // SUBSPACES
    ACROSS: tl.constexpr = (DEPTH * SUBSPACES + TURNED_SLOTS - 1) // TURNED_SLOTS
    REAL: tl.constexpr = out.dtype.element_ty
    down = (tl.program_id(0) // ACROSS).to(tl.int64)
    rows, _ = tile_slots(down, count, TURNED_ROWS)
    slots = tl.program_id(0) % ACROSS * TURNED_SLOTS + tl.arange(0, TURNED_SLOTS)
    columns, exists = slots, slots < DEPTH * SUBSPACES
    is_real = exists
    if DEPTH * SUBSPACES > WIDTH:
        subspaces = (slots // DEPTH).to(tl.int64)
        columns = subspaces * WIDTH // SUBSPACES + slots % DEPTH
        is_real &= columns < (subspaces + 1) * WIDTH // SUBSPACES
    tile = tl.load(values + rows[:, None] * WIDTH + columns[None, :], is_real[None, :], 0.0).to(
        REAL
    )
    if centres is not None:
        centres += tl.load(labels + rows).to(tl.int64)[:, None] * WIDTH
        tile -= tl.load(centres + columns[None, :], is_real[None, :], 0.0)
    first = down * TURNED_ROWS
    out += first // TILE_ROWS * (DEPTH * SUBSPACES * TILE_ROWS)
    places = tl.multiple_of(first % TILE_ROWS, TURNED_ROWS) + tl.arange(0, TURNED_ROWS)
    tl.store(
        out + slots[None, :] * TILE_ROWS + places[:, None],
        tile * from_bits(scale, REAL),
        exists[None, :],
    )


@triton.jit
def _costs(
    rows: tl.tensor, words: tl.tensor, costs: tl.tensor, DEPTH: tl.constexpr, SCREEN: tl.constexpr
) -> tl.tensor:
    """From pointers to the first slot of each side. A screen takes half of the arithmetic."""
    for slot in tl.range(DEPTH, loop_unroll_factor=DEPTH if DEPTH <= MOST_UNROLLED else 2):
        x, y = tl.load(rows + slot * TILE_ROWS), tl.load(words + slot * TILE_ROWS)
        costs = tl.fma(x * -1.0, y, costs) if SCREEN else tl.fma(x - y, x - y, costs)
    return costs


@triton.jit
def _search(
    rows: tl.tensor, words: tl.tensor, biases: tl.tensor, DEPTH: tl.constexpr, WORDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Find the best group, which needs no index for each cost, and then its best word directly.

    Returns that word, its cost, and the lowest of the other groups' costs. With `biases` the
    groups are screened, and that is half of a lower bound, less the row's squared length.

    `words` has them twice: by group, and then by their place in a group, so that the threads'
    different groups lie side by side.
    """
    REAL: tl.constexpr = rows.dtype.element_ty
    highest, groups = tl.full((TILE_ROWS,), INFINITY, REAL), tl.full((TILE_ROWS,), 0, tl.int32)
    best, rival = highest, highest
    for group in range(WORDS // GROUP):
        members, costs = (
            group * GROUP + tl.arange(0, GROUP)[:, None],
            tl.zeros((GROUP, TILE_ROWS), REAL),
        )
        if biases is not None:
            costs = tl.broadcast_to(tl.load(biases + members), costs.shape)
        lowest = tl.min(_costs(rows[None, :], words + members, costs, DEPTH, biases is not None), 0)
        rival = tl.minimum(rival, tl.where(lowest < best, best, lowest))
        groups = tl.where(lowest < best, group, groups)
        best = tl.minimum(best, lowest)
    best, winners = highest, 0 * groups
    for member in range(GROUP):
        own = words + WORDS + member * (WORDS // GROUP) + groups
        cost = _costs(rows, own, tl.zeros((TILE_ROWS,), REAL), DEPTH, False)
        winners = tl.where(cost < best, member, winners)
        best = tl.minimum(best, cost)
    return groups * GROUP + winners, best, rival


@Kernel
def _nearest_words(
    codes: tl.tensor,
    errors: tl.tensor,
    turned: tl.tensor,
    words: tl.tensor,
    biases: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    subspaces: tl.tensor,
    DEPTH: tl.constexpr,
    WORDS: tl.constexpr,
    DOUBT: tl.constexpr,
) -> None:
    """What a screen leaves unproven is searched directly: row by row, or if many the whole tile."""
    tile, subspace = tl.program_id(0) // subspaces, tl.program_id(0) % subspaces
    turned += tl.program_id(0).to(tl.int64) * (DEPTH * TILE_ROWS)
    words, places = words + subspace * (DEPTH * TILE_ROWS), tl.arange(0, TILE_ROWS)
    rows, ids = turned + places, tile * TILE_ROWS + places
    if biases is None:
        winners, best, _ = _search(rows, words, None, DEPTH, WORDS)
    else:
        winners, best, rival = _search(rows, words, biases + subspace * WORDS, DEPTH, WORDS)
        squares = _costs(rows, rows, tl.zeros_like(best), DEPTH, True) * (DOUBT - 1)
        is_proven = best * (1 + DOUBT) + UNDERFLOW < squares + 2 * rival
        waiting = tl.where(is_proven & (squares < INFINITY) | (ids >= count), TILE_ROWS, places)
        unproven = tl.sum((waiting < TILE_ROWS).to(tl.int32))
        if unproven > MOST_RECHECKED:
            winners, best, _ = _search(rows, words, None, DEPTH, WORDS)
        else:
            for _row in range(unproven):
                place, nothing = tl.min(waiting), tl.zeros((WORDS,), best.dtype)
                costs = _costs(turned + place, words + tl.arange(0, WORDS), nothing, DEPTH, False)
                lowest, winner = tl.min(costs, 0, return_indices=True)
                winners = tl.where(places == place, winner, winners)
                best = tl.where(places == place, lowest, best)
                waiting = tl.where(places == place, TILE_ROWS, waiting)
    tl.store(codes + ids * subspaces + subspace, winners, ids < count)
    if errors is not None:
        tl.store(errors + subspace * stride + ids, best, ids < count)


def _turned(values: Array, centres: Array | None, labels: Array | None, books: Codebooks) -> Array:
    (count, width), slots, real = values.shape, books.columns.size, books.words.dtype
    out = cp.empty((ceil_div(count, TILE_ROWS.value), slots, TILE_ROWS.value), real)
    _turn(
        ceil_div(count, TURNED_ROWS.value) * ceil_div(slots, TURNED_SLOTS.value),
        *(out, values, centres, labels, count, as_bits(books.scale, precision_for(real))),
        WIDTH=width,
        SUBSPACES=books.subspaces,
    )
    return out


def pq_encode(
    values: Array,
    centres: Array | None,
    labels: Array | None,
    books: Codebooks,
    errors: Array | None = None,
) -> Array:
    (count, width), (subspaces, depth) = values.shape, books.columns.shape
    by_member = books.words.reshape(-1, GROUP.value, width).swapaxes(0, 1).reshape(-1, width)
    words = _turned(cp.concatenate([books.words, by_member]), None, None, books)
    # Of both sides' squared lengths, the share that covers a screen's rounding.
    doubt, biases = (3 * depth + 8) * float(np.finfo(words.dtype).epsneg), None
    if depth > 1:  # with one column, words lie too close together for a screen
        own = words.reshape(subspaces, depth, -1)[:, :, : len(books.words)]
        biases = (own * own).sum(axis=1) * ((1 - doubt) / 2)
    codes = cp.empty((count, subspaces), np.uint8)
    step = max(1, BATCH_VALUES // width // TILE_ROWS.value) * TILE_ROWS.value
    for start in range(0, count, step):
        own = slice(start, start + step)
        turned = _turned(values[own], centres, None if labels is None else labels[own], books)
        _nearest_words(
            len(turned) * subspaces,
            *(
                codes[own],
                None if errors is None else errors.ravel()[start:],
                turned,
                words,
                biases,
            ),
            *(len(codes[own]), count, subspaces),
            DEPTH=depth,
            WORDS=len(books.words),
            DOUBT=doubt,
        )
        del turned
    return codes
