"""Learn a quantizer from a sample: centres by balanced k-means, then words for the residuals."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.inverted import scale_to
from distgpu.backend.metrics import COSINE, EUCLIDEAN, Metric
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.index.ivf.codebooks import fit_codebooks, stretched_words
from distgpu.index.ivf.quantizer import Quantizer, rotated
from distgpu.index.ivf.rotation import fit_rotation
from distgpu.kmeans.grouped import fit_in_groups
from distgpu.kmeans.lloyd import Options, fit_kmeans
from distgpu.runtime.block import Block
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.sampling import Sample
from distgpu.runtime.table import Table

SPLIT_EVERY, LEAST_SPLITS = 3, 5
"""Splitting clusters in every round takes longer, and balances them no better."""
LEAST_MEAN_COSINE = 2.0**-8


@dataclass(frozen=True)
class Design:
    """All that a quantizer depends on, beside the sample."""

    metric: Metric
    n_lists: int
    max_iter: int
    seed: int
    groups: int
    """With more than one, the sample is cut into so many, and each gets its own centres."""
    residuals: int
    """How many of the sample's rows the words learn from."""
    subspaces: int = 0
    bits: int = 0
    rotates: bool = False

    @property
    def clustering(self) -> Metric:
        return COSINE if self.metric.unit_rows else EUCLIDEAN


def train(table: Table, design: Design) -> tuple[Quantizer | None, None]:
    """Only the first worker returns it."""
    spacing = min(SPLIT_EVERY, -(-design.max_iter // LEAST_SPLITS))
    options = Options(
        design.n_lists,
        "random",
        n_init=1,
        max_iter=design.max_iter,
        tol=0.0,
        balanced=True,
        seed=design.seed,
        split_every=spacing,
    )
    chosen = Sample(table.n_rows, design.residuals, design.seed).numbers(range(design.residuals))
    if design.groups == 1:
        fit, _ = fit_kmeans(table, options)
        centres = _shrunk(table, fit.centres, fit.inertia)
        quantizer = table.with_rows(chosen, partial(_learn_codes, table.backend, design, centres))
        return None if table.peers.rank else quantizer, None
    report(Advanced("reading"))
    rows = table.shelves.of_rows(Block.finite_values)
    centres = _shrunk(table, *fit_in_groups(table, rows, options, design.groups))
    (values,) = table.shelves.take(chosen[:0] if table.peers.rank else chosen, rows)
    if table.peers.rank:
        return None, None
    values = table.backend.prepare(values, table.metric, table.precision).dense()
    return _learn_codes(table.backend, design, centres, values), None


def _shrunk(table: Table, centres: np.ndarray, inertia: float) -> np.ndarray:
    """Under cosine, shorten the centres to the rows' means, which leaves shorter residuals."""
    if not table.metric.unit_rows:
        return centres
    return centres * float(max(1 - inertia / table.n_rows, LEAST_MEAN_COSINE))


def _learn_codes(backend: Backend, design: Design, on_host: np.ndarray, rows: Array) -> Quantizer:
    report(Advanced("learning codes"))
    centres, precision = backend.asarray(on_host), precision_for(on_host.dtype)
    labels = backend.nearest(Rows(rows, precision), Rows(centres, precision), EUCLIDEAN, "auto")[1]
    rows -= centres[labels]
    sizes = to_host(backend.xp.abs(rows).max(axis=1))
    spread = float(np.median(sizes[sizes > 0]) if sizes.any() else abs(on_host).max())
    if not design.subspaces:
        return Quantizer(design.metric, on_host, spread)
    coding = design.subspaces, design.bits, np.random.default_rng([design.seed, design.subspaces])
    if not design.rotates:
        words = stretched_words(backend, rows, fit_codebooks(backend, rows, *coding))
        return Quantizer(design.metric, on_host, spread, words, design.subspaces)
    rows *= (scale := scale_to(1, sizes.max(), precision))
    rotation, coded = fit_rotation(backend, rows, *coding)
    centres = to_host(rotated(backend, centres, rotation))
    words = stretched_words(backend, rows, coded) / scale
    return Quantizer(design.metric, centres, spread, words, design.subspaces, to_host(rotation))
