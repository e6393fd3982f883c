"""Merging lists and joining their members, on both backends, against plain Python."""

import sys
from itertools import permutations

import dask.config
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from benchmarks.benchdata import embeddings
from distgpu.backend.arrays import to_host
from distgpu.backend.lists import EMPTY, MEMBERS, Lists, Standing
from distgpu.backend.metrics import COSINE, METRICS
from distgpu.backend.precision import FLOAT32
from distgpu.backend.select import get_backend
from distgpu.backend.selection import Neighbours
from distgpu.distances.neighbours import Search
from tests.oracles import backend_matrix


def current():
    return get_backend(dask.config.get("distgpu.backend"))


@pytest.mark.parametrize(("length", "width"), [(1, 1), (5, 1), (32, 33), (70, 9)])
def test_lists_hold_the_best_of_all_that_was_offered(both, length, width):
    random = np.random.default_rng(length)
    costs = random.choice(np.float32([-1, 0, 0, 1, 2, 3, np.inf]), (4, 150))
    rounds = [(random.integers(3, size=n), random.integers(-1, 150, (n, width))) for n in (7, 20)]

    def merge():
        backend = current()
        lists = Lists(*(backend.xp.full((4, length), *x) for x in ((np.inf, "f4"), (EMPTY, "i8"))))
        for targets, ids in rounds:
            lists.entries[...] &= -2
            offers = map(backend.asarray, (costs[targets[:, None], ids], ids))
            backend.merge_lists(lists, backend.asarray(targets), Neighbours(*offers))
        return list(map(to_host, lists))

    for found, entries in both(merge):
        for row in range(4):
            old, new = (set(ids[targets == row].ravel()) - {-1} for targets, ids in rounds)
            best = sorted((costs[row, id], 2 * id + (id not in old)) for id in old | new)
            expected = [*best, *[(np.inf, EMPTY)] * length][:length]
            assert list(zip(found[row], entries[row], strict=True)) == expected


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("width", "scale"), [(20, 1), (300, 1e-12)])
def test_a_join_proposes_all_that_could_enter_and_little_else(both, metric, width, scale):
    random, rows = np.random.default_rng(0), embeddings(np, 100, width) * np.float32(scale)
    rows[5], rows[6], rows[7] = 0, rows[8], np.nextafter(rows[8], np.inf)
    costs = backend_matrix("cpu", rows, rows, metric) * (-1 if metric == "inner_product" else 1)
    order, ids = costs.argsort(axis=1), np.arange(100, dtype=np.int32) * 3
    known, worst = order[:, 1:20:2], np.sort(costs)[:, 19].copy()
    members = np.int32([random.permutation(100)[:MEMBERS] for _ in range(3)])
    members[0, :4], members[1, 9:] = [5, 6, 7, 8], -1

    def join():
        backend = current()
        prepared = backend.prepare(backend.asarray(rows), METRICS[metric], FLOAT32)
        standing = Standing(*map(backend.asarray, (ids, ids[known], worst)))
        parts = backend.local_join(
            prepared, standing, backend.asarray(members), METRICS[metric], 99_000
        )
        return {divmod(pair, 1 << 32) for part in parts for pair in part.tolist()}

    met = {pair for join in members for pair in permutations(join[join >= 0], 2)}
    unknown = {(row, other) for row, other in met if other not in (row, *known[row])}
    needed = {(row, other) for row, other in unknown if costs[row, other] <= worst[row]}
    for found in both(join):
        assert needed <= found <= unknown
        assert len(found) < 1.2 * len(needed)


@pytest.mark.parametrize("copies", [0, 1500])
def test_each_query_meets_only_the_rows_before_its_limit(both, monkeypatch, copies):
    monkeypatch.setattr(sys.modules["distgpu.backend.gpu.top_k"], "FEW_PRODUCTS", 0)
    rows = embeddings(np, 400 + copies, 9)
    rows[300 : 300 + copies] = rows[-1]
    limits = np.array([0, 1, 2, 64, 65, 299, 310, len(rows) - 1])

    def search():
        backend, search = current(), Search(COSINE, 1, FLOAT32, 1 << 24)
        queries, others, own = map(backend.asarray, (rows[limits], rows, limits))
        return list(map(to_host, search.best(backend, queries, others, limits=own)))

    costs = backend_matrix("cpu", rows[limits], rows, "cosine")
    costs[np.arange(len(rows)) >= limits[:, None]] = np.inf
    for found, ids in both(search):
        assert_array_equal(found[:, 0], costs.min(axis=1))
        assert_array_equal(ids[1:, 0], costs.argmin(axis=1)[1:])
