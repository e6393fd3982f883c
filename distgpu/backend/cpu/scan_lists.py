"""Each query's best in its lists: bound every entry's cost, and measure those that bound lowest."""

import itertools

import numpy as np

from distgpu.backend.cpu import scan_search
from distgpu.backend.cpu.costs import plain_doubt
from distgpu.backend.cpu.device import BLOCK_VALUES, blocks, borrowing, compiled, side_by_side
from distgpu.backend.cpu.least import least
from distgpu.backend.cpu.reference import reference
from distgpu.backend.cpu.screen import squared_length
from distgpu.backend.inverted import MOST_ENTRIES, Decoder, Inverted
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Rows
from distgpu.backend.selection import Neighbours

TILE_VALUES = BLOCK_VALUES // 4


@compiled
def _decode(
    out: np.ndarray, codes: np.ndarray, words: np.ndarray, subspaces: int, bits: int
) -> None:
    width, last = out.shape[1], codes.shape[1] - 1
    edges = np.arange(subspaces + 1) * width // subspaces
    for row in range(len(out)):
        for subspace in range(subspaces):
            byte, shift = subspace * bits >> 3, subspace * bits & 7
            both = np.int64(codes[row, byte]) | np.int64(codes[row, min(byte + 1, last)]) << 8
            code = both >> shift & (1 << bits) - 1
            for column in range(edges[subspace], edges[subspace + 1]):
                out[row, np.uintp(column)] += words[code, np.uintp(column)]


def decoded(decoder: Decoder, codes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The rows that entries stand for, in a new array."""
    if (books := decoder.books) is None:
        return codes.astype(decoder.precision.dtype)
    out = decoder.centres[labels]
    _decode(out, codes, books.words, books.subspaces, books.bits)
    return out


@borrowing
def _centre(side: np.ndarray, centre: np.ndarray, scale: float, squares: np.ndarray) -> None:
    """Move and scale rows in place, and take their squared lengths."""
    for row in range(len(side)):
        for column in range(len(centre)):
            side[row, column] = (side[row, column] - centre[column]) * scale
        squares[row] = squared_length(side[row])


@compiled
def _square_bounds(
    queries: np.ndarray, vectors: np.ndarray, centre: np.ndarray, scale: float, doubt: float
) -> np.ndarray:
    """Lower bounds on scaled squared distances. It overwrites both sides."""
    own, other = np.empty(len(queries), queries.dtype), np.empty(len(vectors), queries.dtype)
    _centre(queries, centre, scale, own)
    _centre(vectors, centre, scale, other)
    bounds, kept = queries @ vectors.T, queries.dtype.type(1 - doubt)
    for row in range(len(own)):
        square = own[row] * kept - np.finfo(queries.dtype).tiny * queries.dtype.type(len(centre))
        for entry in range(len(other)):
            product = bounds[row, entry]
            bounds[row, entry] = square - (product + product) + other[entry] * kept
    return bounds


def _product_bounds(queries: np.ndarray, vectors: np.ndarray, doubt: float) -> np.ndarray:
    """Lower bounds on negated products."""
    with np.errstate(all="ignore"):
        # Where the reference's sum could overflow, so does this.
        sizes = np.outer(abs(queries).sum(axis=1), abs(vectors).max(axis=1))
        return -(queries @ vectors.T) - sizes * doubt


def _bound_all(
    lists: Inverted,
    queries: np.ndarray,
    probes: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
    product: bool,
) -> None:
    """A list is decoded once for many queries. A query's lists lie end to end in `out`."""
    decoder, order = lists.decoder, np.argsort(probes, axis=None)
    labels, firsts = np.unique(probes.ravel()[order], return_index=True)
    asking, ranks = np.divmod(order, probes.shape[1])
    places = asking * out.shape[1] + starts[asking, ranks]
    step, ends = max(1, min(TILE_VALUES // queries.shape[1], 512)), [*firsts.tolist(), len(order)]

    real, doubt = queries.dtype.type, 2 * plain_doubt(queries.shape[1], decoder.precision)

    def bound_tile(label: int, own: slice, pairs: slice) -> np.ndarray:
        vectors = decoded(decoder, lists.codes[own], np.full(own.stop - own.start, label))
        sides = queries.take(asking[pairs], axis=0), vectors
        if product:
            return _product_bounds(*sides, doubt)
        return _square_bounds(*sides, decoder.centres[label], real(decoder.scale), doubt)

    def bound(start: int, stop: int) -> None:
        for place in range(start, stop):
            label, (first, end) = labels[place], ends[place : place + 2]
            opening, closing = lists.edges[label : label + 2].tolist()
            for entry, pair in itertools.product(
                range(opening, closing, step), range(first, end, step)
            ):
                own, pairs = (
                    slice(entry, min(entry + step, closing)),
                    slice(pair, min(pair + step, end)),
                )
                allowed = None if lists.allowed is None else lists.allowed[own]
                shifted = places[pairs] + (entry - opening)
                _place(out.ravel(), shifted, bound_tile(label, own, pairs), allowed)

    side_by_side(bound, blocks(len(labels), BLOCK_VALUES // 8))


@compiled
def _place(
    out: np.ndarray, places: np.ndarray, bounds: np.ndarray, allowed: np.ndarray | None
) -> None:
    """A bound that overflowed rules nothing out."""
    for pair, place in enumerate(places):
        for entry in range(bounds.shape[1]):
            if allowed is None or allowed[entry]:
                bound = bounds[pair, entry]
                out[np.uintp(place + entry)] = bound if abs(bound) < np.inf else -np.inf


def _floors(bounds: np.ndarray, decoder: Decoder, metric: Metric) -> np.ndarray:
    """As costs, which the reference's own rounding cannot go under."""
    if metric.product:
        return bounds
    with np.errstate(over="ignore"):
        floors = np.sqrt(bounds.clip(0)) * (1 - 2 * decoder.precision.error) / decoder.scale
        return floors if metric.root else floors * metric.factor * floors


def scan_lists(
    lists: Inverted, queries: np.ndarray, probes: np.ndarray, k: int, length: int, metric: Metric
) -> tuple[Neighbours, np.ndarray]:
    if scan_search.pays_in_lists(lists, probes, k):
        return scan_search.in_lists(lists, queries, probes, k, metric), np.empty(0, np.int64)
    decoder, precision, (count, n_probes) = lists.decoder, lists.decoder.precision, probes.shape
    starts = np.pad(np.diff(lists.edges)[probes].cumsum(axis=1), ((0, 0), (1, 0)))
    bounds = np.full((count, max(length, starts.max())), np.inf, precision.dtype)
    _bound_all(lists, queries, probes, starts, bounds, metric.product)
    lowest, columns = least(bounds, length)
    del bounds

    asking, slots = np.nonzero(lowest < np.inf)
    spaced = np.arange(count)[:, None] * MOST_ENTRIES
    ranks = np.searchsorted((starts + spaced).ravel(), (columns + spaced)[asking, slots], "right")
    ranks = ranks - 1 - asking * (n_probes + 1)
    labels = probes[asking, ranks]
    listed = lists.edges[labels] + columns[asking, slots] - starts[asking, ranks]
    costs, positions = np.full_like(lowest, np.inf), np.full_like(columns, MOST_ENTRIES)
    positions[asking, slots] = listed

    def measure(start: int, stop: int) -> None:
        own = slice(start, stop)
        vectors = Rows(decoded(decoder, lists.codes[listed[own]], labels[own]), precision)
        values = reference(
            Rows(queries, precision), vectors, asking[own], np.arange(stop - start), metric
        )
        costs[asking[own], slots[own]] = np.fmin(-values if metric.product else values, np.inf)

    side_by_side(measure, blocks(len(listed), 4 * queries.shape[1]))
    order = np.lexsort((positions, costs))[:, :k]
    best = Neighbours(*(np.take_along_axis(array, order, 1) for array in (costs, positions)))
    best.ids[best.ids == MOST_ENTRIES] = -1
    has_more = (lowest[:, -1] < np.inf) & (starts[:, -1] > length)
    return best, np.flatnonzero(
        has_more & ~(best.costs[:, -1] < _floors(lowest[:, -1], decoder, metric))
    )
