"""Pruning and the beam search, on both backends, against plain Python."""

import dask.config
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from benchmarks.benchdata import embeddings
from distgpu import GraphIndex
from distgpu.backend.arrays import to_host
from distgpu.backend.links import Links
from distgpu.backend.lists import EMPTY
from distgpu.backend.metrics import METRICS
from distgpu.backend.precision import precision_for
from distgpu.backend.select import get_backend
from distgpu.backend.selection import Neighbours
from tests.conftest import needs_gpu
from tests.oracles import assert_same_arrays, backend_matrix

KINDS = [
    ("euclidean", 130, 1e-30, "f4"),
    ("sqeuclidean", 3, 1, "f8"),
    ("cosine", 20, 1, "f2"),
    ("inner_product", 70, 1, "f4"),
]


def current():
    return get_backend(dask.config.get("distgpu.backend"))


def prepared(values, metric):
    return current().prepare(
        current().asarray(values), METRICS[metric], precision_for(values.dtype)
    )


def rows_and_costs(count, metric, width, scale, dtype):
    rows = (embeddings(np, count, width) * np.float32(scale)).astype(dtype)
    rows[5], rows[6] = 0, rows[0]
    return rows, backend_matrix("cpu", rows, rows, metric) * (-1 if METRICS[metric].product else 1)


@pytest.mark.parametrize(("metric", "width", "scale", "dtype"), KINDS)
def test_a_candidate_stays_unless_a_kept_one_is_nearer_to_it(both, metric, width, scale, dtype):
    rows, costs = rows_and_costs(40, metric, width, scale, dtype)
    ids = np.argsort(costs[:2], axis=1, kind="stable")[:, 1:15].copy()
    own = np.take_along_axis(costs[:2], ids, 1)
    ids[1, 5:], own[0, 4:] = -1, costs.min()  # a short list, and one that fills up

    def prune():
        candidates = Neighbours(*map(current().asarray, (own, ids)))
        return list(
            map(to_host, current().prune(prepared(rows, metric), candidates, 7, METRICS[metric]))
        )

    for kept_costs, kept_ids in both(prune):
        for row in range(2):
            kept = {}
            for cost, other in zip(own[row], ids[row], strict=True):
                if other >= 0 and not any(costs[other, better] < cost for better in kept):
                    kept[other] = cost
            expected = [*kept.items(), *[(-1, np.inf)] * 7][:7]
            assert list(zip(kept_ids[row], kept_costs[row], strict=True)) == expected


@pytest.mark.parametrize("most", [5, 33])
def test_the_first_distinct_ids_are_listed(both, most):
    ids = np.random.default_rng(0).integers(-1, [[3], [400]], (2, 40), np.int32)
    for found in both(lambda: to_host(current().first_distinct(current().asarray(ids), most))):
        for row, given in zip(found, ids, strict=True):
            assert row.tolist() == [*dict.fromkeys(given[given >= 0]), *[-1] * most][:most]


def walked(costs, lists, start, width, probes):
    met, followed = {start}, set()
    while True:
        beam = sorted(met, key=lambda row: (costs[row], row))[:width]
        if not (waiting := [row for row in beam[:probes] if row not in followed]):
            return beam
        followed.add(waiting[0])
        met |= set(lists(waiting[0])) - {-1}


@pytest.mark.parametrize(
    ("kind", "degree", "width", "probes"),
    [(KINDS[0], 5, 4, 4), (KINDS[1], 37, 70, 2), (KINDS[2], 2, 40, 35), (KINDS[3], 8, 1, 1)],
)
def test_a_beam_follows_its_best_rows_down_the_levels(both, kind, degree, width, probes):
    (rows, costs), metric = rows_and_costs(60, *kind), kind[0]
    random, places = np.random.default_rng(0), np.arange(60, dtype=np.int32) * 2
    base, upper = (
        random.integers(12 if degree == 2 else 60, size=(60, degree)),
        np.full((20, 40), -1),
    )
    base[::3, -1], upper[:, :2] = -1, random.integers(10, size=(20, 2))
    queries = [0, 5]

    def search():
        links = Links(*(current().asarray(a.astype(np.int32)) for a in (base, upper, places)), 3, 2)
        sides = prepared(rows[queries], metric), prepared(rows, metric)
        return list(
            map(to_host, current().beam_search(*sides, links, width, probes, METRICS[metric]))
        )

    for found_costs, entries in both(search):
        for query, own_costs, own in zip(queries, found_costs, entries, strict=True):
            (start,) = walked(costs[query], lambda row: upper[2 * row + 1], 3, 1, 1)
            (start,) = walked(costs[query], lambda row: upper[2 * row], start, 1, 1)
            beam = walked(costs[query], lambda row: base[row], start, width, probes)
            assert (own[own != EMPTY] >> 1).tolist() == beam
            assert_array_equal(own_costs[: len(beam)], costs[query, beam])


@needs_gpu
@pytest.mark.parametrize(
    ("metric", "width", "degree", "dtype"),
    [
        ("euclidean", 128, 32, "f4"),
        ("cosine", 300, 16, "f2"),
        ("inner_product", 40, 70, "f4"),
        ("sqeuclidean", 3, 5, "f8"),
    ],
)
def test_the_backends_build_and_find_the_same(both, monkeypatch, metric, width, degree, dtype):
    monkeypatch.setattr("distgpu.index.graph.candidates.EXACT_TERMS", 2000**2 * width)
    rows = embeddings(np, 12_000, width, dtype=dtype)
    rows[::40], rows[7] = rows[1], 0

    def arrays():
        index = GraphIndex(degree, metric).fit(rows[:10_000]).add(rows[10_000:])
        found = *index.search(rows[:500], 10), *index.search(rows[:9], 300, 200)
        allowed = (index.search(rows[:50], 5, 8, allow=range(0, 12_000, n)) for n in (2, 500))
        return *index._contents.arrays.values(), *found, *(a for pair in allowed for a in pair)

    assert_same_arrays(*both(arrays))
