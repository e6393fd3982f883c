"""Bring rows' bounds up to date with the centres' drift."""

import triton
import triton.language as tl

from distgpu.backend.gpu.bounds import GROW, NOBODY, Bounds, at_least, pack, quads, unpack
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, append, form_of, tile_slots
from distgpu.backend.gpu.screen import read_leader
from distgpu.backend.gpu.search import Search
from distgpu.backend.gpu.sketch import CONTESTED, HOPEFUL, STALE
from distgpu.backend.protocol import Array, Drift

BLOCK = tl.constexpr(512)


@triton.jit
def _in_frame(drift: tl.tensor, frame: tl.tensor) -> tl.tensor:
    return (drift * tl.load(frame)).to(tl.float32) * GROW


@Kernel
def _sort_out(
    hopeful: tl.tensor,
    stale: tl.tensor,
    counters: tl.tensor,
    bounds: tl.tensor,
    labels: tl.tensor,
    drift: tl.tensor,
    rest_drift: tl.tensor,
    frame: tl.tensor,
    count: tl.tensor,
) -> None:
    ids, exists = tile_slots(tl.program_id(0), count, BLOCK)
    _, estimate, rest, _ = unpack(tl.load(quads(bounds, ids)))
    if labels is not None:
        estimate += _in_frame(tl.load(drift + tl.load(labels + ids)), frame)
    holds = estimate < rest - _in_frame(tl.load(rest_drift), frame)
    append(hopeful, counters + HOPEFUL, ids, exists & holds)
    append(stale, counters + STALE, ids, exists & ~holds)


@Kernel
def _loosen(
    contested: tl.tensor,
    stale: tl.tensor,
    counters: tl.tensor,
    labels: tl.tensor,
    hopeful: tl.tensor,
    leaders: tl.tensor,
    bounds: tl.tensor,
    shortlists: tl.tensor,
    lows: tl.tensor,
    drift: tl.tensor,
    movers: tl.tensor,
    rest_drift: tl.tensor,
    frame: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    n_movers: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    slots, exists = tile_slots(tl.program_id(0), count, BLOCK)
    ids = tl.load(hopeful + slots)
    upper, estimate, rest, squares = unpack(tl.load(quads(bounds, ids)))
    label = tl.load(labels + ids)
    listed = label[:, None] if shortlists is None else tl.load(quads(shortlists, ids))

    rival = tl.full((BLOCK,), -INFINITY, tl.float32)
    for part in range(parts):
        score, place, runner_up = read_leader(leaders, part, slots, count)
        mover = tl.load(movers + tl.minimum(place, n_movers - 1)).to(tl.int32)
        is_listed = tl.max((listed == mover[:, None]).to(tl.int32), 1) > 0
        rival = tl.maximum(rival, tl.where(is_listed, runner_up, score))
    rest = rest * (1 / GROW) - _in_frame(tl.load(rest_drift), frame)
    rest = tl.minimum(rest, at_least(rival, squares, FORM))
    upper = upper * GROW + _in_frame(tl.load(drift + label), frame)

    if shortlists is None:
        estimate = upper
    else:
        low = tl.load(quads(lows, ids)) * (1 / GROW)
        low -= _in_frame(tl.load(drift + listed, listed != NOBODY, 0.0), frame)
        tl.store(quads(lows, ids), low, exists[:, None])
        in_reach = tl.sum(((listed != NOBODY) & ~(low > upper[:, None])).to(tl.int32), 1)
        proven = (upper < rest) & (in_reach == 1)
        append(contested, counters + CONTESTED, ids, exists & ~proven & (estimate < rest))
    tl.store(quads(bounds, ids), pack(upper, estimate, rest, squares), exists[:, None])
    append(stale, counters + STALE, ids, exists & ~(estimate < rest))


def sort_out(
    search: Search, bounds: Bounds, frame: Array, drift: Drift, hopeful: Array, stale: Array
) -> None:
    """List the rows whose bounds may survive, which alone are worth scoring against the movers."""
    # Without a shortlist, nothing will take a row's own drift off its bound again.
    labels = search.labels if bounds.shortlists is None else None
    arrays = hopeful, stale, search.counters, bounds.own, labels, drift.distances, drift.rest, frame
    _sort_out(ceil_div(search.x.length, BLOCK.value), *arrays, search.x.length)


def loosen(
    search: Search,
    bounds: Bounds,
    frame: Array,
    drift: Drift,
    hopeful: Array,
    leaders: Array,
    contested: Array | None,
    stale: Array,
) -> None:
    """List the hopeful rows whose label is no longer proven. `leaders` are among the movers."""
    _loosen(
        ceil_div(len(hopeful), BLOCK.value),
        *(contested, stale, search.counters, search.labels, hopeful, leaders, *bounds, *drift),
        *(frame, len(hopeful), len(leaders), len(drift.movers)),
        FORM=form_of(search.rows),
        num_warps=8,
    )
