"""Exact nearest centres: screen, prove, recheck."""

import cupy as cp
import numpy as np

from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.prove import prove
from distgpu.backend.gpu.recheck import recheck
from distgpu.backend.gpu.reference import pair_distances
from distgpu.backend.gpu.screen import BATCH_ROWS, screen, screen_split
from distgpu.backend.gpu.search import Search
from distgpu.backend.gpu.sketch import new_counters, require_finite, sketch_both
from distgpu.backend.gpu.sketch_bytes import are_bytes, sketch_bytes
from distgpu.backend.gpu.tiles import split_is_faster, tiles_for
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Rows


def nearest(rows: Rows, centres: Rows, metric: Metric, method: str) -> tuple[Array, Array]:
    count, width = rows.values.shape
    if count > BATCH_ROWS:
        batches = (slice(start, start + BATCH_ROWS) for start in range(0, count, BATCH_ROWS))
        found = [nearest(rows.take(batch), centres, metric, method) for batch in batches]
        distances, labels = map(cp.concatenate, zip(*found, strict=True))
        return distances, labels
    tiles = tiles_for(current_card().architecture, width, are_bytes(rows, centres))
    if tiles.integers:
        counters = new_counters()
        x, y = sketch_bytes(rows, centres, tiles, metric)
    else:
        x, y, counters = sketch_both(rows, centres, tiles, metric)

    split = method == "split" or (method == "auto" and split_is_faster(count, y.length, width))
    leaders = screen_split(x, y, tiles) if split else screen(x, y, tiles)
    search = Search(rows, centres, x, y, tiles, metric, cp.empty(count, np.int32), counters)
    unproven = prove(search, leaders)
    distances = pair_distances(rows, centres, search.labels, metric)
    recheck(search, unproven, distances)
    require_finite(counters)
    return distances, search.labels
