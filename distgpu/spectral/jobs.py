"""The job that embeds a graph, and its size. Making one reads none of its rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import power_of_two
from distgpu.backend.protocol import Array
from distgpu.runtime.job import Job, Shelving, Work
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shelves import RowResults
from distgpu.runtime.spread import Tiles
from distgpu.runtime.table import Table
from distgpu.spectral.affinity import Affinity
from distgpu.spectral.dense import LONGEST_SIDE
from distgpu.spectral.embed import Options, Spectrum, embed
from distgpu.spectral.labels import Sample, draw_sample
from distgpu.spectral.matrix import GATHERED_COPIES
from distgpu.spectral.multilevel import band_values
from distgpu.spectral.solver import columns_for
from distgpu.spectral.sources import KEPT_BYTES, SORTING_BYTES, Source

TILES, TILE_ROWS = 16, (1 << 10, 1 << 16)
BAND_BYTES, SQUARE_BYTES, SMALL_COPIES = 96, 64, 32
USUAL_ROUNDS, USUAL_PRODUCTS = 20, 200


class Spec(NamedTuple):
    affinity: Callable[[Tiles, int], Affinity]
    options: Options
    dropped: int
    """How many of the first vectors are left out of the embedding."""
    sample_size: int
    """No sample is drawn if the components are all that the embedding shows."""


def spectral_job(source: Source, spec: Spec) -> Job:
    (n_rows, width), n_vectors = source.rows.shape, spec.options.n_vectors
    step = int(np.clip(power_of_two(math.ceil(n_rows / TILES)), *TILE_ROWS))
    # One component leaves the most to solve for.
    columns, tile = columns_for(1, n_vectors), min(step, n_rows)
    basis, block = 8 * columns.width, 8 * columns.size
    kept = source.row_bytes + source.entries * KEPT_BYTES + basis + 2 * block
    passing = max(source.entries * SORTING_BYTES, basis * (1 + 2 * source.is_dense) + 6 * block)
    band = BAND_BYTES * band_values(math.ceil(source.entries * n_rows))
    least = 4 * tile * basis + SMALL_COPIES * basis * columns.width + band
    if source.is_dense:
        side = min(tile, LONGEST_SIDE)
        least += SQUARE_BYTES * side * (side + width)
        met = USUAL_ROUNDS * n_rows * (1 + columns.width // width)
        sent = USUAL_ROUNDS * (basis + width * source.rows.dtype.itemsize)
    else:
        met, sent = USUAL_PRODUCTS * columns.size, USUAL_PRODUCTS * block
    ample = least + GATHERED_COPIES * n_rows * basis
    shelving = Shelving(
        math.ceil(kept + passing), False, least, ample, sent, stays=True, row_step=step
    )
    results = np.dtype((source.precision.dtype, (n_vectors - spec.dropped,))), np.dtype(np.int32)
    host = source.host_bytes + band + 3 * 8 * spec.sample_size * n_vectors
    work = Work(met, results, 0, method="within room", host_bytes=host, shelving=shelving)
    return Job(source.rows, EUCLIDEAN, source.precision, work)


def embed_table(table: Table, spec: Spec) -> tuple[tuple[Spectrum, Sample | None], RowResults]:
    """Its results are the embedding, and each row's group of components."""
    report(Advanced("reading"))
    tiles, options, sample = Tiles(table), spec.options, None
    spectrum, embedding, groups = embed(tiles, spec.affinity(tiles, options.seed), options)
    if spec.sample_size and spectrum.n_iter:
        sample = draw_sample(tiles, embedding, spec.sample_size, options.seed)

    def results(own: range) -> list[Array]:
        places, real = tiles.places(own), table.precision.dtype
        return [embedding[places, spec.dropped :].astype(real, "C"), groups[places].copy()]

    return (spectrum, sample), results
