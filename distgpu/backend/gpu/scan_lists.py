"""Each query's best in its lists: measure the entries that bound lowest, and prove the k-th."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.arrays import to_host
from distgpu.backend.gpu.arithmetic import as_bits, from_bits
from distgpu.backend.gpu.launch import Kernel, ceil_div, warp_programs
from distgpu.backend.gpu.least import choose, least_of_first
from distgpu.backend.gpu.list_bounds import bound_lists, floor_of, layout_of, read_codes
from distgpu.backend.gpu.reference import reference
from distgpu.backend.gpu.rows import INFINITY, form_of, tile_slots
from distgpu.backend.inverted import MOST_ENTRIES, Inverted
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Rows
from distgpu.backend.selection import Neighbours

NOBODY, CHUNK = tl.constexpr(MOST_ENTRIES), tl.constexpr(128)
DECODED_VALUES = 1 << 21
"""The scratch into which programs decode, each its own part."""


@triton.jit
def _last_not_past(starts: tl.tensor, count: tl.tensor, columns: tl.tensor) -> tl.tensor:
    ranks = 0 * columns
    while count > 1:
        middles = ranks + count // 2
        ranks = tl.where(tl.load(starts + middles) <= columns, middles, ranks)
        count -= count // 2
    return ranks


@Kernel
def _measure_entries(
    costs: tl.tensor,
    positions: tl.tensor,
    decoded: tl.tensor,
    bounds: tl.tensor,
    columns: tl.tensor,
    starts: tl.tensor,
    queries: tl.tensor,
    probes: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    centres: tl.tensor,
    edges: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    n_probes: tl.tensor,
    FORM: tl.constexpr,
    LAYOUT: tl.constexpr,
    METRIC: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * BATCH + tl.arange(0, BATCH)
    for batch in range(tl.program_id(0), tl.cdiv(count, BATCH), tl.num_programs(0)):
        slots, exists = tile_slots(batch, count, BATCH)
        asking, column = slots // length, tl.load(columns + slots)
        is_entry = tl.load(bounds + slots) < INFINITY
        pairs = asking * n_probes + _last_not_past(starts + asking * n_probes, n_probes, column)
        labels = tl.load(probes + pairs).to(tl.int64)
        listed = tl.where(is_entry, tl.load(edges + labels) + column - tl.load(starts + pairs), 0)
        if words is None:
            values = reference(queries, None, asking, codes, None, listed, FORM, METRIC)
        else:
            tl.debug_barrier()
            for first in range(0, FORM.width, FORM.lanes):
                chunk = (first + tl.arange(0, FORM.lanes)).to(tl.int64)[None, :]
                subspaces, inside = (
                    ((chunk + 1) * LAYOUT.subspaces - 1) // FORM.width,
                    chunk < FORM.width,
                )
                chosen = read_codes(codes, listed[:, None], subspaces.to(tl.int32), LAYOUT)
                centre = tl.load(centres + labels[:, None] * FORM.width + chunk, inside)
                rows = centre + tl.load(words + chosen * FORM.width + chunk, inside)
                tl.store(decoded + own[:, None] * FORM.width + chunk, rows, inside)
            tl.debug_barrier()
            values = reference(queries, None, asking, decoded, None, own, FORM, METRIC)
        if METRIC.product:
            values = tl.where(values == values, -values, INFINITY)
        tl.store(costs + slots, tl.where(is_entry, values, INFINITY), exists)
        tl.store(positions + slots, tl.where(is_entry, listed, NOBODY + slots % length), exists)


@Kernel
def _prove_lists(
    is_open: tl.tensor,
    positions: tl.tensor,
    costs: tl.tensor,
    bounds: tl.tensor,
    counts: tl.tensor,
    units: tl.tensor,
    k: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    METRIC: tl.constexpr,
) -> None:
    """A query is open unless all that it did not measure must cost more than its k-th."""
    query = tl.program_id(0).to(tl.int64)
    bound, unit = tl.load(bounds + (query + 1) * length - 1), tl.load(units + query)
    floor = floor_of(bound, unit, from_bits(scale, units.dtype.element_ty), METRIC)
    is_beaten = tl.load(costs + (query + 1) * k - 1) < floor
    has_more = (bound < INFINITY) & (tl.load(counts + query) > length)
    tl.store(is_open + query, tl.where(is_beaten, 0, has_more.to(tl.int32)))
    for first in range(0, k, CHUNK):
        slots = first + tl.arange(0, CHUNK)
        own = positions + query * k + slots
        tl.store(own, -1, tl.load(own, slots < k, 0) >= NOBODY)


def scan_lists(
    lists: Inverted, queries: Array, probes: Array, k: int, length: int, metric: Metric
) -> tuple[Neighbours, Array]:
    decoder, (count, n_probes) = lists.decoder, probes.shape
    matrix, starts, counts, units = bound_lists(lists, queries, probes, length, metric.product)
    lowest = least_of_first(matrix, counts, length)
    del matrix

    form, real = form_of(Rows(queries, decoder.precision)), queries.dtype
    fitting = max(1, DECODED_VALUES // (form.warp_rows * form.width))
    programs = min(warp_programs(ceil_div(count * length, form.warp_rows)), fitting)
    costs, positions = cp.empty((count, length), real), cp.empty((count, length), np.int32)
    words = decoded = None
    if decoder.books:
        words, decoded = decoder.books.words, cp.empty(programs * form.warp_rows * form.width, real)
    _measure_entries(
        programs,
        *(costs, positions, decoded, *lowest, starts, queries, probes),
        *(lists.codes, words, decoder.centres, lists.edges, count * length, length, n_probes),
        FORM=form,
        LAYOUT=layout_of(decoder),
        METRIC=metric,
        BATCH=form.warp_rows,
        num_warps=1,
    )
    best, is_open = Neighbours.empty(cp, count, k, real), cp.empty(count, np.uint8)
    choose(best, costs, positions, None)
    _prove_lists(
        count,
        *(is_open, best.ids, best.costs, lowest.costs, counts, units),
        *(k, length, as_bits(decoder.scale, decoder.precision)),
        METRIC=metric,
        num_warps=1,
    )
    return best, np.flatnonzero(to_host(is_open))
