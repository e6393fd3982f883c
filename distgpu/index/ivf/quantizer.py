"""What training learns, and how it turns rows into entries and queries into probes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.inverted import LARGEST_WORD, TYPICAL_RESIDUAL, Codebooks, Decoder, scale_to
from distgpu.backend.metrics import EUCLIDEAN, INNER_PRODUCT, Metric
from distgpu.backend.precision import Precision, precision_for
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.distances.neighbours import Search
from distgpu.runtime.fitted import storable_type

UNIT_COSINE = Metric("cosine of unit rows", factor=0.5)


@dataclass(frozen=True, eq=False)
class Quantizer:
    """A trained index, on the host. Centres and words are for rows once scaled and rotated."""

    metric: Metric
    centres: np.ndarray
    spread: float
    """A typical residual's largest coordinate."""
    words: np.ndarray | None = None
    subspaces: int = 0
    rotation: np.ndarray | None = None
    _coders: dict[Any, "Coder"] = field(default_factory=dict)

    @property
    def precision(self) -> Precision:
        return precision_for(self.centres.dtype)

    @property
    def n_labels(self) -> int:
        """Under cosine, all-zero rows have a list of their own after the centres' lists."""
        return len(self.centres) + self.metric.unit_rows

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        named = {
            "cluster_centers": self.centres,
            "codebooks": self.words,
            "rotation": self.rotation,
        }
        return {name: array for name, array in named.items() if array is not None}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def code_type(self, stored: np.dtype) -> np.dtype:
        """The type of one entry's code, for rows that are stored in some type."""
        if self.words is not None:
            return np.dtype((np.uint8, (Codebooks(self.words, self.subspaces, 1).code_bytes,)))
        real = self.centres.dtype
        is_kept = stored.itemsize <= real.itemsize and stored == storable_type(stored)
        kept = stored if is_kept and not self.metric.unit_rows else real
        return np.dtype((kept, self.centres.shape[1:]))

    def on(self, backend: Backend) -> "Coder":
        """The same on a device, to which it is copied only once."""
        if backend not in self._coders:
            precision, books = self.precision, None
            if self.words is not None:
                scale = scale_to(LARGEST_WORD, abs(self.words).max(), precision)
                books = Codebooks(backend.asarray(self.words), self.subspaces, scale)
            scale = scale_to(TYPICAL_RESIDUAL, self.spread, precision)
            decoder = Decoder(backend.asarray(self.centres), books, precision, scale)
            rotation = None if self.rotation is None else backend.asarray(self.rotation)
            self._coders[backend] = Coder(backend, self.metric, decoder, rotation)
        return self._coders[backend]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_coders": {}}


class Probed(NamedTuple):
    queries: Array
    """Scaled and rotated, as the entries are."""
    lists: Array

    def take(self, rows: Array) -> "Probed":
        return Probed(self.queries[rows], self.lists[rows])


class Coder(NamedTuple):
    """A quantizer on a device."""

    backend: Backend
    metric: Metric
    decoder: Decoder
    rotation: Array | None

    @property
    def measure(self) -> Metric:
        """The metric between a query, once scaled and rotated, and what an entry stands for."""
        return UNIT_COSINE if self.metric.unit_rows else self.metric

    def encode(self, values: Array, code_type: np.dtype) -> tuple[Array, Array]:
        """Each row's list and its entry there."""
        backend, (centres, books) = self.backend, (self.decoder.centres, self.decoder.books)
        if values.itemsize > centres.itemsize:
            with np.errstate(over="ignore"):
                values = values.astype(centres.dtype)
        vectors, is_blank = self._placed(values)
        rows = backend.prepare(vectors, EUCLIDEAN, self.decoder.precision)
        labels = backend.nearest(rows, Rows(centres, rows.precision), EUCLIDEAN, "auto")[1]
        if books:
            codes = _packed(backend, backend.pq_encode(rows.values, centres, labels, books), books)
        else:
            codes = vectors.astype(code_type.base, copy=False)
        if is_blank is not None:
            labels = backend.xp.where(is_blank, np.int32(len(centres)), labels)
        return labels, codes

    def probe(self, queries: Array, n_probes: int, room: int) -> Probed:
        """Each query's nearest lists."""
        vectors, _ = self._placed(queries)
        centres, metric = self.decoder.centres, INNER_PRODUCT if self.metric.product else EUCLIDEAN
        search = Search(metric, min(n_probes, len(centres)), self.decoder.precision, room)
        return Probed(vectors, search.best(self.backend, vectors, centres).ids)

    def _placed(self, values: Array) -> tuple[Array, Array | None]:
        """Rows as the centres are, scaled and rotated, and under cosine which are all zero."""
        backend, precision, is_blank = self.backend, self.decoder.precision, None
        if self.metric.unit_rows:
            rows = backend.prepare(values, self.metric, precision)
            assert rows.units is not None
            values, is_blank = rows.dense(), rows.units[:, 1] == 0
        if self.rotation is not None:
            values = rotated(backend, values, self.rotation)
        return values, is_blank


def rotated(backend: Backend, values: Array, rotation: Array) -> Array:
    """Each row's products with the rotation's rows. Its bits depend on no other row."""
    precision = precision_for(rotation.dtype)
    rows, axes = (backend.prepare(x, INNER_PRODUCT, precision) for x in (values, rotation))
    return backend.pairwise(rows, axes, INNER_PRODUCT, None)


def _packed(backend: Backend, codes: Array, books: Codebooks) -> Array:
    """Codes of `books.bits` each, end to end with the low bits first, as Faiss keeps them."""
    if books.bits == 8:
        return codes
    # Eight codes fill a whole number of bytes. Their gaps are closed in pairs, fours and eights.
    words = backend.xp.pad(codes, ((0, 0), (0, -books.subspaces % 8))).view(np.uint64)
    for size, lows in (1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF):
        low, gap = words & np.uint64(lows), np.uint64(size * (8 - books.bits))
        words = low | (words ^ low) >> gap
    eights = words.view(np.uint8).reshape(len(codes), -1, 8)[:, :, : books.bits]
    return eights.reshape(len(codes), -1)[:, : books.code_bytes].copy()
