"""Lower bounds on the cost of every entry in each query's lists, from tensor cores.

Both sides are residuals from the list's centre, scaled and rounded to float16. A list is decoded
once for a tile of the queries that probe it. docs/accuracy.md derives the bounds.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import as_bits, from_bits
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.moves import LABEL_SHIFT, list_moves
from distgpu.backend.gpu.rows import INFINITY, tile_slots
from distgpu.backend.inverted import TYPICAL_RESIDUAL, Decoder, Inverted, subspace_columns
from distgpu.backend.precision import Precision, power_of_two
from distgpu.backend.protocol import Array

PROBES, TYPICAL = tl.constexpr(32), tl.constexpr(TYPICAL_RESIDUAL)
ALIGNED = tl.constexpr(4)
"""A list's bounds start at a multiple of this, so that they are stored as vectors."""
LONGEST_PIECE, LEAST_DEPTH, DEEPEST = 8, 16, 128
SORTED_PAIRS, CROWDED_PAIRS = 0.5, 8
"""From so many queries for each list, sorting them by list pays, and then a larger tile does."""
PROGRAMS_A_MULTIPROCESSOR, LONGEST_WINDOW = 8, 32
SPAN_ROWS, MOST_SPANS = 4096, 8


@dataclass(frozen=True, eq=False)
class Layout:
    """The compile-time facts of a scan. A word is gathered in pieces, which pad it with zeros."""

    width: int
    precision: Precision
    subspaces: int
    """0 for whole rows."""
    bits: int
    code_bytes: int
    piece: int
    pieces: int
    """Of one word."""
    depth: int
    """Slots in one product."""
    slots: int
    doubt: float
    """Of the two sides' squared lengths, the share that covers the rounding."""


@cache
def _layout(width: int, precision: Precision, subspaces: int, bits: int, code_bytes: int) -> Layout:
    word = ceil_div(width, subspaces or 1)
    piece = min(LONGEST_PIECE, power_of_two(word))
    used = (subspaces or 1) * (word + -word % piece)
    depth = max(LEAST_DEPTH, power_of_two(used)) if used <= DEEPEST else DEEPEST // 2
    slots, pieces = used + -used % depth, ceil_div(word, piece)
    doubt = 1.05 * 2.0**-10 + (slots + 16) * 2.0**-22
    return Layout(width, precision, subspaces, bits, code_bytes, piece, pieces, depth, slots, doubt)


def layout_of(decoder: Decoder) -> Layout:
    books = decoder.books
    coding = (books.subspaces, books.bits, books.code_bytes) if books else (0, 0, 0)
    return _layout(decoder.centres.shape[1], decoder.precision, *coding)


def _tables(decoder: Decoder, layout: Layout) -> tuple[Array | None, Array | None]:
    """Each slot's column or -1, and the rounded words by piece, word and slot."""
    if (books := decoder.books) is None:
        return None, None
    if "tables" not in decoder.scratch:
        used = subspace_columns(layout.width, layout.subspaces, layout.piece).ravel()
        columns = cp.asarray(np.pad(used, (0, layout.slots - len(used)), constant_values=-1), "i4")
        words = cp.where(columns >= 0, books.words[:, columns] * decoder.scale, 0).astype(
            np.float16
        )
        decoder.scratch["tables"] = (
            columns,
            words.reshape(len(words), -1, layout.piece).swapaxes(0, 1).copy(),
        )
    return decoder.scratch["tables"]


@triton.jit
def read_codes(
    codes: tl.tensor, positions: tl.tensor, subspaces: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """The code of some subspaces in some entries, or 0 past the last subspace."""
    codes, exists = codes + positions * LAYOUT.code_bytes, subspaces < LAYOUT.subspaces
    if LAYOUT.bits == 8:
        found = tl.load(codes + subspaces, exists, 0).to(tl.int32)
    else:
        byte, shift = subspaces * LAYOUT.bits >> 3, subspaces * LAYOUT.bits & 7
        found = tl.load(codes + byte, exists, 0).to(tl.int32)
        if LAYOUT.bits != 4:
            found |= (
                tl.load(codes + byte + 1, exists & (shift + LAYOUT.bits > 8), 0).to(tl.int32) << 8
            )
        found = found >> shift & (1 << LAYOUT.bits) - 1
    return found


@Kernel
def _lay_out(
    bounds: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    units: tl.tensor,
    halves: tl.tensor,
    biases: tl.tensor,
    queries: tl.tensor,
    probes: tl.tensor,
    centres: tl.tensor,
    edges: tl.tensor,
    columns: tl.tensor,
    n_probes: tl.tensor,
    stride: tl.tensor,
    least: tl.tensor,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """For one query and each of its lists: where the bounds go, and the query's side of them."""
    REAL: tl.constexpr = queries.dtype.element_ty
    query, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, LAYOUT.depth)
    queries, scale, total = queries + query * LAYOUT.width, from_bits(scale, REAL), 0 * query
    own_scale = scale
    if PRODUCT:
        sizes = tl.full((LAYOUT.depth,), 0, REAL)
        for first in range(0, LAYOUT.width, LAYOUT.depth):
            sizes = tl.maximum(
                sizes, tl.abs(tl.load(queries + first + chunk, first + chunk < LAYOUT.width, 0.0))
            )
        own_scale = TYPICAL / tl.maximum(tl.max(sizes), 64 / LAYOUT.precision.largest)
    tl.store(units + query, 1 / own_scale)
    for tile in range(tl.cdiv(n_probes, PROBES)):
        ranks, exists = tile_slots(tile, n_probes, PROBES)
        pairs = query * n_probes + ranks
        labels = tl.load(probes + pairs).to(tl.int64)
        lengths = tl.load(edges + labels + 1) - tl.load(edges + labels)
        lengths = tl.where(exists, lengths + (-lengths & ALIGNED - 1), 0)
        tl.store(starts + pairs, total + tl.cumsum(lengths) - lengths, exists)
        total += tl.sum(lengths)
        bias = tl.full((PROBES,), -(2.0**-33) * LAYOUT.slots, tl.float32)
        for first in range(0, LAYOUT.slots, LAYOUT.depth):
            own = first + chunk if columns is None else tl.load(columns + first + chunk)
            is_real = (own < LAYOUT.width if columns is None else own >= 0)[None, :]
            x = tl.load(queries + own[None, :], is_real, 0.0)
            centre = tl.load(centres + labels[:, None] * LAYOUT.width + own[None, :], is_real, 0.0)
            half = (tl.broadcast_to(x, centre.shape) if PRODUCT else x - centre) * own_scale
            rounded = half.to(tl.float32).to(tl.float16)
            tl.store(
                halves + pairs[:, None] * LAYOUT.slots + (first + chunk)[None, :],
                rounded,
                exists[:, None],
            )
            squares = rounded.to(tl.float32) * rounded.to(tl.float32)
            if PRODUCT:
                terms = (half * (centre * scale)).to(tl.float32) * 2
                doubt = (LAYOUT.slots // LAYOUT.depth + 64) * 2.0**-22
                bias -= tl.sum(terms + tl.abs(terms) * doubt + squares * LAYOUT.doubt, 1)
            else:
                # Adding a word to its centre rounds it.
                lost = (centre * (scale * (4 * LAYOUT.precision.error))).to(tl.float32)
                bias += tl.sum(squares * (1 - LAYOUT.doubt) - lost * lost, 1)
        tl.store(biases + pairs, bias, exists)
    for first in range(total, least, LAYOUT.depth):
        tl.store(bounds + query * stride + first + chunk, INFINITY, first + chunk < least)
    tl.store(counts + query, tl.maximum(total, least))


@triton.jit
def _residuals(
    codes: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Some entries' rounded residuals in the slots from `first`."""
    if table is None:
        columns = (first + tl.arange(0, LAYOUT.depth))[None, :]
        inside = columns < LAYOUT.width
        tile = tl.load(codes + positions[:, None] * LAYOUT.width + columns, inside, 0.0)
        tile = (tile.to(scale.dtype) - tl.load(centre + columns, inside, 0.0)) * scale
        rounded = tile.to(tl.float32).to(tl.float16)
    else:
        pieces = (first // LAYOUT.piece + tl.arange(0, LAYOUT.depth // LAYOUT.piece))[None, :]
        chosen = read_codes(codes, positions[:, None], pieces // LAYOUT.pieces, LAYOUT)
        starts = table + ((pieces << LAYOUT.bits) + chosen)[:, :, None] * LAYOUT.piece
        gathered = tl.load(starts + tl.arange(0, LAYOUT.piece))
        rounded = tl.reshape(gathered, (positions.shape[0], LAYOUT.depth))
    return rounded


@Kernel
def _bound(
    bounds: tl.tensor,
    starts: tl.tensor,
    halves: tl.tensor,
    biases: tl.tensor,
    probes: tl.tensor,
    moves: tl.tensor,
    cursors: tl.tensor,
    codes: tl.tensor,
    allowed: tl.tensor,
    table: tl.tensor,
    centres: tl.tensor,
    edges: tl.tensor,
    n_pairs: tl.tensor,
    n_probes: tl.tensor,
    stride: tl.tensor,
    window: tl.tensor,
    spans: tl.tensor,
    copies: tl.tensor,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """A program has one span of the list of each tile of pairs that starts in its window."""
    span, place = tl.program_id(0) % spans, tl.program_id(0) // spans * window
    end, scale = tl.minimum(place + window, n_pairs), from_bits(scale, centres.dtype.element_ty)
    while place < end:
        if moves is None:
            label, stop = tl.load(probes + place).to(tl.int64), place + 1
        else:
            label = tl.load(moves + place) >> LABEL_SHIFT
            place += (tl.load(cursors + label * copies) - place) & (QUERIES - 1)
            stop = tl.minimum(place + QUERIES, tl.load(cursors + (label + 1) * copies))
        if place < tl.minimum(stop, end):
            members = place + tl.arange(0, QUERIES)
            pairs = tl.minimum(members, stop - 1)
            if moves is not None:
                pairs = (tl.load(moves + pairs) - (label << LABEL_SHIFT)) >> 1
            outputs = pairs.to(tl.int32) // n_probes.to(tl.int32) * stride + tl.load(starts + pairs)
            outputs = bounds + tl.multiple_of(outputs, ALIGNED)
            bias = tl.load(biases + pairs)
            held = halves + pairs[:, None] * LAYOUT.slots + tl.arange(0, LAYOUT.depth)[None, :]
            if LAYOUT.slots == LAYOUT.depth:
                held = tl.load(held)
            begin, centre = tl.load(edges + label), centres + label * LAYOUT.width
            length = (tl.load(edges + label + 1) - begin).to(tl.int32)
            for offset in range((span * ROWS).to(tl.int32), length, (spans * ROWS).to(tl.int32)):
                entries = tl.multiple_of(offset, ROWS) + tl.arange(0, ROWS)
                positions = begin + tl.minimum(entries, length - 1)
                products, squares = (
                    tl.zeros((ROWS, QUERIES), tl.float32),
                    tl.zeros((ROWS,), tl.float32),
                )
                for first in range(0, LAYOUT.slots, LAYOUT.depth):
                    y = _residuals(codes, positions, table, centre, scale, first, LAYOUT)
                    x = held if LAYOUT.slots == LAYOUT.depth else tl.load(held + first)
                    products = tl.dot(y, x.T, products)
                    squares += tl.sum(y.to(tl.float32) * y.to(tl.float32), 1)
                squares *= (0 if PRODUCT else 1) - LAYOUT.doubt
                found = tl.fma(products, -2.0, squares[:, None] + bias[None, :])
                found = tl.where(
                    tl.abs(found) < INFINITY, found, -INFINITY
                )  # which rules nothing out
                is_allowed = entries < length
                if allowed is not None:
                    is_allowed &= tl.load(allowed + positions) != 0
                found = tl.where(is_allowed[:, None], found, INFINITY)
                exists = (entries < tl.cdiv(length, ALIGNED) * ALIGNED)[:, None] & (members < stop)[
                    None, :
                ]
                tl.store(outputs[None, :] + entries[:, None], found, exists)
        place = stop


@triton.jit
def floor_of(
    bound: tl.tensor, unit: tl.tensor, scale: tl.tensor, METRIC: tl.constexpr
) -> tl.tensor:
    """The least cost that an entry with such a bound can have."""
    if METRIC.product:
        floor = (bound - tl.abs(bound) * 2.0**-18).to(unit.dtype) * 0.5 * unit / scale
    else:
        floor = tl.sqrt(tl.maximum(bound, 0.0) * (1 - 2.0**-9)).to(unit.dtype) * unit
        if not METRIC.root:
            floor = floor * METRIC.factor * floor
    return floor


class _Cut(NamedTuple):
    """How pairs of a query and a list are dealt to programs. The tiles were measured on an H100."""

    is_sorted: bool
    rows: int
    queries: int
    window: int
    spans: int

    @classmethod
    def of(cls, lists: Inverted, layout: Layout, count: int, n_pairs: int) -> "_Cut":
        n_lists, longest = len(lists.longest), int(lists.longest[0])
        is_sorted = count > 1 and n_pairs > SORTED_PAIRS * n_lists
        queries = 64 if is_sorted and n_pairs > CROWDED_PAIRS * n_lists else 16
        rows = 64 if layout.slots == layout.depth else 128
        tiles = min(n_pairs, n_lists + n_pairs // queries) if is_sorted else n_pairs
        filling = PROGRAMS_A_MULTIPROCESSOR * current_card().multiprocessors // tiles
        spans = min(max(filling, min(longest // SPAN_ROWS, MOST_SPANS)), ceil_div(longest, rows))
        return cls(is_sorted, rows, queries, min(n_pairs // tiles, LONGEST_WINDOW), max(spans, 1))


class Bounds(NamedTuple):
    matrix: Array
    """A row for each query, with its lists end to end. Infinity is for an entry that is barred."""
    starts: Array
    counts: Array
    units: Array


def bound_lists(
    lists: Inverted, queries: Array, probes: Array, least: int, product: bool
) -> Bounds:
    """Each query gets `least` bounds or more, the last ones infinite if need be."""
    decoder, (count, n_probes), n_pairs = lists.decoder, probes.shape, probes.size
    layout, n_lists = layout_of(decoder), len(decoder.centres)
    (columns, table), scale = _tables(decoder, layout), as_bits(decoder.scale, decoder.precision)
    stride = max(least, int(lists.longest[n_probes - 1]) + ALIGNED.value * n_probes)
    stride += -stride % ALIGNED.value
    found = Bounds(
        cp.empty((count, stride), np.float32),
        cp.empty(n_pairs, np.int32),
        cp.empty(count, np.int32),
        cp.empty(count, queries.dtype),
    )
    sides = cp.empty((n_pairs, layout.slots), np.float16), cp.empty(n_pairs, np.float32)
    _lay_out(
        count,
        *(*found, *sides, queries, probes, decoder.centres, lists.edges, columns),
        *(n_probes, stride, least, scale),
        LAYOUT=layout,
        PRODUCT=product,
    )

    cut, moves, cursors, copies = _Cut.of(lists, layout, count, n_pairs), None, None, 0
    if cut.is_sorted:
        moves, cursors = list_moves(probes.ravel(), None, n_lists)
        copies = (len(cursors) - 1) // n_lists
    allowed = None if lists.allowed is None else lists.allowed.view(np.uint8)
    _bound(
        ceil_div(n_pairs, cut.window) * cut.spans,
        *(found.matrix, found.starts, *sides, probes, moves, cursors),
        *(lists.codes, allowed, table, decoder.centres, lists.edges),
        *(n_pairs, n_probes, stride, cut.window, cut.spans, copies, scale),
        LAYOUT=layout,
        ROWS=cut.rows,
        QUERIES=cut.queries,
        PRODUCT=product,
        num_stages=1,  # gathers are slower as asynchronous copies
    )
    return found
