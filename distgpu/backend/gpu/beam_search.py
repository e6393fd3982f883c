"""Walk a graph index from its entry towards each query. One program has one query.

A beam is a sorted list in global memory, so that one kernel serves every width. No set of visited
rows is kept: a row that comes again is in the beam already, or is turned away as it was before.
"""

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel
from distgpu.backend.gpu.merge_lists import CHUNK, _insert, _places_in
from distgpu.backend.gpu.prune import costs_between
from distgpu.backend.gpu.rows import form_of
from distgpu.backend.links import Links
from distgpu.backend.lists import Lists
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Rows


@triton.jit
def _first_waiting(entries: tl.tensor, probes: tl.tensor) -> tl.tensor:
    """The place of the best row that has not had its turn, or `probes`."""
    place, first = probes, tl.full((), 0, tl.int32)
    while first < place:
        places = first + tl.arange(0, CHUNK)
        is_waiting = tl.load(entries + places, places < probes, 0) & 1 != 0
        place, first = tl.min(tl.where(is_waiting, places, probes)), first + CHUNK
    return place


@Kernel
def _beam_search(
    costs: tl.tensor,
    entries: tl.tensor,
    x: tl.tensor,
    x_units: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    base: tl.tensor,
    upper: tl.tensor,
    places: tl.tensor,
    entry: tl.tensor,
    top: tl.tensor,
    degree: tl.tensor,
    upper_stride: tl.tensor,
    width: tl.tensor,
    probes: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
) -> None:
    query, lanes, one = tl.cast(tl.program_id(0), tl.int64), tl.arange(0, CHUNK), tl.arange(0, 1)
    costs, entries = costs + query * width, entries + query * width
    tl.store(costs + one, costs_between(x, x_units, query, y, y_units, entry + one, FORM, METRIC))
    row = entry
    for level in range(top, -1, -1):
        length = tl.where(level > 0, 1, width).to(tl.int32)
        turns, place = tl.minimum(length, probes.to(tl.int32)), tl.full((), 0, tl.int32)
        while place < turns:
            tl.debug_barrier()
            tl.store(entries + place, 2 * row)
            tl.debug_barrier()
            links = base + row * degree
            if level > 0:
                links = upper + (tl.load(places + row) + level - 1) * upper_stride
            for first in range(0, degree, CHUNK):
                ids = tl.load(links + first + lanes, first + lanes < degree, -1).to(tl.int64)
                others, new = tl.maximum(ids, 0), 2 * ids + 1
                cost = costs_between(x, x_units, query, y, y_units, others, FORM, METRIC)
                spots = _places_in(costs, entries, length, cost, new)
                enters = (new > 0) & (spots < length)
                enters &= tl.load(entries + spots, enters) | 1 != new
                if tl.max(enters.to(tl.int32)) > 0:
                    _insert(costs, entries, length, cost, new, spots, enters)
            place = _first_waiting(entries, turns)
            row = tl.load(entries + tl.where(place < turns, place, 0)) >> 1


def beam_search(
    queries: Rows, rows: Rows, links: Links, width: int, probes: int, metric: Metric
) -> Lists:
    shape, form = (len(queries.values), width), form_of(rows)
    beams = Lists.empty(cp, shape, rows.precision.dtype)
    _beam_search(
        shape[0],
        *(*beams, queries.values, queries.units, rows.values, rows.units, *links),
        *(links.base.shape[1], links.upper.shape[1], width, probes),
        FORM=form,
        METRIC=metric,
        num_warps=4,
    )
    return beams
