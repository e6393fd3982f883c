"""The rows' first principal components. A sample gives the axes, and all rows are then streamed."""

from functools import partial
from typing import Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.cpu.device import on_one_thread
from distgpu.backend.metrics import EUCLIDEAN, INNER_PRODUCT
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.backend.select import get_backend
from distgpu.runtime.block import Block
from distgpu.runtime.columns import Columns
from distgpu.runtime.inputs import Input
from distgpu.runtime.job import Job, Work
from distgpu.runtime.jobs import run
from distgpu.runtime.sampling import Sample
from distgpu.runtime.sparse_inputs import SparseInput
from distgpu.runtime.table import Table

SAMPLE_VALUES, SAMPLE_ROWS = 1 << 23, (256, 1 << 14)
SAMPLE_COPIES = 4
"""In float64 on the host, while scikit-learn works on it."""


def principal_components(rows: Input | SparseInput, count: int, seed: int) -> Any:
    """In the rows' form, and at any common scale."""
    if isinstance(rows, SparseInput):
        return _of_sparse(rows, count, seed)
    return run(principal_job(rows, count), _project_table, count, seed)[1][0]


def principal_job(rows: Input, count: int) -> Job:
    precision, width, size = precision_for(rows.dtype), rows.shape[1], _sample_size(rows.shape)
    work = Work(
        count,
        (np.dtype((precision.dtype, (count,))),),
        model_bytes=8 * (count + 2) * width,
        method="matrix",
        sample_rows=size,
        row_copies=3,
        needs_results=True,
        host_bytes=8 * SAMPLE_COPIES * (size + min(size, width)) * width,
    )
    return Job(rows, EUCLIDEAN, precision, work)


def _sample_size(shape: tuple[int, ...]) -> int:
    return min(shape[0], int(np.clip(SAMPLE_VALUES // shape[1], *SAMPLE_ROWS)))


def _project_table(table: Table, count: int, seed: int) -> tuple[None, Columns]:
    size = _sample_size((table.n_rows, table.width))
    ids = Sample(table.n_rows, size, seed).numbers(range(size))
    model = table.with_rows(ids, partial(_projection, count, seed))
    return None, table.map(_project, table.backend.asarray(model))


def _projection(count: int, seed: int, sample: Array) -> np.ndarray:
    """A row of means, a row of the scale that brings the centred sample near 1, and the axes."""
    rows = np.nan_to_num(to_host(sample).astype(float), copy=False)  # `_project` names a bad row
    scale = max(rows.max(), -rows.min()) or 1.0
    rows /= scale
    found = _fitted(rows, count, seed)
    model = [found.mean_ * scale, np.full(rows.shape[1], scale), found.components_]
    return np.vstack(model).astype(sample.dtype)


def _project(block: Block, model: Array) -> tuple[Array]:
    backend, (means, scales), axes = block.backend, model[:2], model[2:]
    block.origin.require_finite(backend, block.values)
    centred = (block.rows.dense() - means) / scales
    return (backend.matrix(block.prepare(centred), block.prepare(axes), INNER_PRODUCT),)


def _of_sparse(given: SparseInput, count: int, seed: int) -> np.ndarray:
    """They are in this process's memory, so there is nothing to stream."""
    from scipy.sparse import csr_array

    rows = given.on_host().load(get_backend("cpu"), np.dtype(float))
    scaled = rows.values / abs(rows.values).max(initial=np.finfo(float).tiny)
    matrix = csr_array((scaled, (rows.owners, rows.columns)), shape=given.shape)
    if not (matrix.max(axis=0) - matrix.min(axis=0)).count_nonzero():  # ARPACK needs some variance
        return np.zeros((given.shape[0], count))
    matrix = matrix.toarray() if count == min(given.shape) else matrix
    return on_one_thread(_fitted(matrix, count, seed).transform, matrix)


def _fitted(rows: Any, count: int, seed: int) -> Any:
    from sklearn.decomposition import PCA

    def fit() -> PCA:
        with np.errstate(invalid="ignore"):  # equal rows have no variance to explain
            return PCA(count, random_state=seed % 2**32).fit(rows)

    return on_one_thread(fit)
