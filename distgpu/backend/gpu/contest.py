"""Settle rows by measuring the centres on their shortlists."""

import triton.language as tl

from distgpu.backend.gpu.bounds import GROW, NOBODY, Bounds, pack, quads, unpack
from distgpu.backend.gpu.launch import Kernel, warp_programs
from distgpu.backend.gpu.reference import reference
from distgpu.backend.gpu.rows import INFINITY, append, form_of, tile_slots
from distgpu.backend.gpu.search import Search
from distgpu.backend.gpu.sketch import CONTESTED, STALE
from distgpu.backend.protocol import Array

FAR = tl.constexpr(2.0**60)
NARROW_ROWS, WIDE_ROWS = 2, 1


@Kernel
def _contest(
    labels: tl.tensor,
    stale: tl.tensor,
    counters: tl.tensor,
    contested: tl.tensor,
    bounds: tl.tensor,
    shortlists: tl.tensor,
    lows: tl.tensor,
    x: tl.tensor,
    x_units: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    frame: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    count, scale = tl.load(counters + CONTESTED), tl.load(frame)
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        slots, exists = tile_slots(tile, count, ROWS)
        ids = tl.load(contested + slots)
        listed, low = tl.load(quads(shortlists, ids)), tl.load(quads(lows, ids))
        upper, _, rest, squares = unpack(tl.load(quads(bounds, ids)))
        waiting = tl.where(low > upper[:, None], NOBODY, listed)
        best, label = tl.full(ids.shape, INFINITY, FORM.real), tl.zeros(ids.shape, tl.int32)
        upper = tl.full(ids.shape, INFINITY, tl.float32)
        # From the highest centre down, so that the lowest of equals stays.
        centre = tl.max(waiting, 1)
        while tl.max(centre) != NOBODY:
            safe = tl.maximum(centre, 0).to(tl.int64)
            rival = reference(x, x_units, ids, y, y_units, safe, FORM, METRIC)
            chord = rival if METRIC.root else tl.sqrt(rival * (1 / METRIC.factor))
            length = (chord * scale).to(tl.float32)
            wins, measured = (centre != NOBODY) & (rival <= best), waiting == centre[:, None]
            best, label = tl.where(wins, rival, best), tl.where(wins, centre, label)
            upper = tl.where(wins, length * GROW, upper)
            length = tl.where(length < FAR, length * (1 / GROW), 0.0)
            low = tl.where(measured & (waiting != NOBODY), length[:, None], low)
            waiting = tl.where(measured, NOBODY, waiting)
            centre = tl.max(waiting, 1)
        tl.store(labels + ids, label, exists)
        tl.store(quads(lows, ids), low, exists[:, None])
        tl.store(quads(bounds, ids), pack(upper, upper, rest, squares), exists[:, None])
        lost = exists & ~(upper < rest)
        if tl.max(lost.to(tl.int32)) > 0:
            append(stale, counters + STALE, ids, lost)


def contest(search: Search, bounds: Bounds, frame: Array, contested: Array, stale: Array) -> None:
    """Give each contested row its best listed centre. It is stale if another may be better."""
    form = form_of(search.rows)
    _contest(
        warp_programs(len(contested)),
        *(search.labels, stale, search.counters, contested, *bounds, *search.exact, frame),
        FORM=form,
        METRIC=search.metric,
        ROWS=NARROW_ROWS if form.chunks == 1 else WIDE_ROWS,
        num_warps=1,
    )
