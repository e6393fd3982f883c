"""Measure an index's recall against exact search."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import COSINE, EUCLIDEAN
from distgpu.backend.precision import FLOAT64
from distgpu.backend.select import get_backend
from distgpu.backend.selection import Neighbours
from distgpu.distances.knn import knn
from distgpu.distances.neighbours import merged, without_own
from distgpu.index.contents import Contents, Found, Original, SearchOptions
from distgpu.runtime.inputs import Home, Input
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.residence import as_dask
from distgpu.runtime.sampling import Sample, sampled

SAMPLED_QUERIES, MIRRORED_RANK = 1000, 10


def recall_by_effort(
    contents: Contents,
    queries: np.ndarray | None,
    options: SearchOptions,
    efforts: Sequence[int],
    search: Callable[[np.ndarray, SearchOptions], Found],
) -> dict[int, float]:
    """With no queries, some of the rows stand for them, and none counts as its own neighbour."""
    originals, own = contents.originals(options.source), None
    if queries is None:
        queries, own = _sampled_rows(originals, contents.n_rows)
        if contents.favours_own_rows:
            queries, own = _points_among(contents, originals[0].vectors, queries), None
        else:
            options = options._replace(k=options.k + 1)

    def of_others(found: Neighbours) -> Neighbours:
        return found if own is None else without_own(np, found, own)

    queries = queries.astype(contents.precision.dtype, copy=False)
    truth, recalls = of_others(_exact(contents, originals, queries, options.k)), {}
    for done, effort in enumerate(efforts):
        report(Advanced("measuring recall", done, len(efforts)))
        found = search(queries, options._replace(n_probes=effort))
        costs, rows = of_others(Neighbours(found.costs, found.rows))
        is_hit = np.array(list(map(np.isin, rows, truth.ids)))
        if contents.is_exact(options):
            is_hit |= (costs <= truth.costs[:, -1:]) & (rows >= 0)  # as near as the k-th
        recalls[effort] = float(is_hit.mean())
    return recalls


def _sampled_rows(originals: Iterable[Original], n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    vectors, numbers = [], []
    for part, rows in originals:
        count = part.shape[0]
        sample = Sample(count, min(count, -(-SAMPLED_QUERIES * count // n_rows)), seed=0)
        vectors.append(to_host(sampled(part, sample).in_memory()))
        numbers.append(_taken(rows, sample.numbers(range(sample.size))))
    return np.concatenate(vectors), np.concatenate(numbers)


def _points_among(contents: Contents, vectors: Input, rows: np.ndarray) -> np.ndarray:
    """New points that lie as other rows would: each row, mirrored through two of its neighbours."""
    metric = COSINE if contents.metric.unit_rows else EUCLIDEAN
    rank = min(MIRRORED_RANK, contents.n_rows - 1)
    near = knn(rows, vectors.data, rank + 1, metric.name)[1]
    corners = rows, *(_taken(vectors, near[:, place]) for place in (rank // 2, rank))
    own, first, second = (
        get_backend("cpu").prepare(c.astype(float), metric, FLOAT64).dense() for c in corners
    )
    return (first + (second - own)).clip(-contents.precision.largest, contents.precision.largest)


def _exact(
    contents: Contents, originals: Iterable[Original], queries: np.ndarray, k: int
) -> Neighbours:
    metric, best = contents.metric, None
    for part, rows in originals:
        distances, places = knn(queries, part.data, min(k, part.shape[0]), metric.name)
        costs = distances.astype(queries.dtype) * (-1 if metric.product else 1)
        found = Neighbours(costs, _taken(rows, places))
        best = merged(get_backend("cpu"), k, best, found, any_order=True) if best else found
    assert best is not None
    return best


def _taken(rows: int | Input, places: np.ndarray) -> np.ndarray:
    """An input's rows at some places. A number stands for those that count on from it."""
    if isinstance(rows, int):
        return places + rows
    distinct, inverse = np.unique(places, return_inverse=True)
    data = as_dask(rows.data) if rows.home is Home.LAZY else rows.data
    taken = rows._replace(data=data[distinct])
    return to_host(taken.in_memory())[inverse.reshape(places.shape)]
