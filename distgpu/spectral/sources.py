"""What a graph's weights come from: a job's rows, and how workers make an affinity of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.arrays import on_gpu, to_gpu
from distgpu.backend.precision import Precision, precision_for
from distgpu.backend.protocol import Array
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Input, as_input
from distgpu.runtime.sparse_inputs import SparseInput
from distgpu.runtime.spread import Tiles
from distgpu.spectral.affinity import Affinity, SparseAffinity
from distgpu.spectral.dense import DenseAffinity, given_squares, kept_entries, radial_squares
from distgpu.spectral.matrix import symmetrised

NEGATIVE = "a negative affinity"
KEPT_BYTES, SORTING_BYTES = 48, 80
"""For each entry: in the graph and its coarser levels, and while one of those is made."""


class Source(NamedTuple):
    rows: Input
    precision: Precision
    """That of the embedding."""
    affinity: Callable[[Tiles, int], Affinity]
    """Makes the affinity on a worker, from its rows and the seed."""
    entries: float
    """How many a row has in the sparse matrix, or in the one that stands for a dense one."""
    identity: dict[str, Any]
    """What it depends on, beside its rows."""
    is_dense: bool = False
    row_bytes: int = 0
    """What it keeps for each row, beside the row and those entries."""
    host_bytes: int = 0


def from_lists(indices: Any, precision: Precision) -> Source:
    """Each row is linked to those that it lists."""
    rows = as_input(indices, "X's graph")
    return Source(rows, precision, _listed, 2 * rows.shape[1] + 1, {"from": "lists"})


def from_kernel(rows: Input, gamma: float) -> Source:
    identity = {"from": "rbf", "gamma": gamma}
    return _dense(rows, partial(_radial, gamma), identity, 0)


def from_square(rows: Input) -> Source:
    return _dense(rows, _given, {"from": "square"}, 8 * rows.shape[1])


def from_sparse(matrix: SparseInput) -> Source:
    """Each worker is sent the whole matrix. The job's rows are only its rows' lengths."""
    lengths = np.diff(matrix.offsets)[:, None].astype(float)
    rows = as_input(to_gpu(lengths) if on_gpu(matrix.values) else lengths, "X")
    entries, size = 2 * lengths.mean() + 1, matrix.columns.nbytes + matrix.values.nbytes
    identity = {"from": "sparse", "columns": matrix.columns, "values": matrix.values}
    affinity, precision = partial(_sparse, matrix), precision_for(matrix.dtype)
    return Source(rows, precision, affinity, entries, identity, host_bytes=2 * size)


def _dense(rows: Input, affinity: Any, identity: dict[str, Any], row_bytes: int) -> Source:
    entries = 2 * kept_entries(rows.shape[0]) + 1
    return Source(rows, precision_for(rows.dtype), affinity, entries, identity, True, row_bytes)


def _listed(tiles: Tiles, seed: int) -> Affinity:
    xp, total = tiles.backend.xp, tiles.total
    ids = _read(tiles, lambda ids: (ids < 0) | (ids >= total), "a neighbour that is no row")
    rows = xp.repeat(tiles.numbers(), ids.shape[1])
    columns = ids.ravel().astype(np.int64)
    _require_room(tiles, columns, ids.shape[1])
    return SparseAffinity(symmetrised(tiles, rows, columns, xp.ones(len(rows))))


def _sparse(matrix: SparseInput, tiles: Tiles, seed: int) -> Affinity:
    part, loaded = matrix.part(tiles.own), []

    def load() -> None:
        loaded.append(rows := part.load(tiles.backend, np.dtype(float)))
        if (is_negative := rows.values < 0).any():
            part.origin.refuse(int(rows.owners[int(is_negative.argmax())]), NEGATIVE)

    tiles.peers.fold(load, lambda *_: None)
    rows = loaded.pop()
    _require_room(tiles, rows.columns, matrix.offsets[-1] / tiles.total)
    own = rows.owners.astype(np.int64) + tiles.own.start
    return SparseAffinity(symmetrised(tiles, own, rows.columns, rows.values))


def _require_room(tiles: Tiles, columns: Array, mean_links: float) -> None:
    """The plan gives each row the mean. A worker with hubs or long rows may need a new one."""
    if tiles.peers.size > 1:
        excess = len(columns) + tiles.arrivals(columns) - 2 * mean_links * len(tiles.own)
        size, cause = int(excess * (KEPT_BYTES + SORTING_BYTES)), "Some rows have very many links. "
        tiles.table.require(tiles.table.work._replace(model_bytes=size, cause=cause))


def _radial(gamma: float, tiles: Tiles, seed: int) -> Affinity:
    return DenseAffinity(tiles, radial_squares(tiles, _read(tiles), gamma), seed)


def _given(tiles: Tiles, seed: int) -> Affinity:
    values = _read(tiles, lambda values: values < 0, NEGATIVE)
    return DenseAffinity(tiles, given_squares(tiles, values), seed)


def _read(tiles: Tiles, is_bad: Callable[[Array], Array] | None = None, fault: str = "") -> Array:
    def checked(block: Block) -> Array:
        values = block.finite_values()
        if is_bad and (found := is_bad(values)).any():
            block.origin.refuse(int(found.any(axis=1).argmax()), fault)
        return values

    return tiles.table.shelves.of_rows(checked).array
