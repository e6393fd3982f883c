"""Encoding and scanning lists, on both backends, against float64 NumPy and each other."""

import dask.config
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from benchmarks.benchdata import embeddings
from distgpu.backend.arrays import to_host
from distgpu.backend.inverted import Codebooks, subspace_columns
from distgpu.backend.metrics import METRICS
from distgpu.backend.select import get_backend
from distgpu.index.ivf.entries import Entries
from distgpu.index.ivf.quantizer import Probed, Quantizer
from distgpu.index.ivf.scanning import Piece
from tests.index.helpers import stand_for
from tests.oracles import backend_matrix, gaussian

# The interpreter meets rows that nothing wrote, and NumPy rounds an outlier to float16.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def current():
    return get_backend(dask.config.get("distgpu.backend"))


@pytest.mark.parametrize(
    ("width", "subspaces", "bits", "dtype"),
    [(4, 4, 8, "f4"), (7, 3, 4, "f4"), (22, 2, 5, "f2"), (6, 3, 4, "f8")],
)
def test_a_code_is_the_nearest_word(both, width, subspaces, bits, dtype):
    real = np.result_type(dtype, "f4")
    rows, centres = gaussian(1100, width).astype(dtype), gaussian(3, width, seed=1).astype(real)
    words, labels = gaussian(1 << bits, width, seed=2).astype(real), np.arange(1100, dtype="i4") % 3
    words[14] = np.inf
    if width < 22:  # a screen cannot prove a tie: many in the first tile, and few in the second
        words[9] = words[2]

    def encode():
        backend = current()
        books = Codebooks(backend.asarray(words), subspaces, 4.0)
        errors = backend.xp.empty((subspaces, len(rows)), real)
        codes = backend.pq_encode(*map(backend.asarray, (rows, centres, labels)), books, errors)
        return to_host(codes), to_host(errors)

    (codes, errors), (gpu_codes, gpu_errors) = both(encode)
    gaps = np.square((rows - centres[labels]).astype(float)[:, None] - words)
    for subspace, columns in enumerate(subspace_columns(width, subspaces)):
        costs = gaps[:, :, columns[columns >= 0]].sum(axis=2)
        assert_array_equal(codes[:, subspace], costs.argmin(axis=1))
        assert errors[subspace] == pytest.approx(16 * costs.min(axis=1), rel=1e-5)
    assert_array_equal(gpu_codes, codes)
    assert gpu_errors == pytest.approx(errors, rel=0 if real == "f4" else 1e-14, abs=0)


CASES = {
    "pairs": {"width": 8, "subspaces": 4},
    "few queries": {"queries": 1, "metric": "inner_product", "bits": 5},
    "wide words": {"width": 150, "subspaces": 7, "bits": 4, "metric": "sqeuclidean"},
    "whole rows": {"subspaces": 0, "dtype": "f2"},
    "wide rows": {"subspaces": 0, "width": 130, "metric": "inner_product"},
    "float64": {"dtype": "f8", "scale": 1e-100},
    "tiny": {"scale": 1e-25},
    "huge": {"scale": 1e25, "subspaces": 0},
    "offset": {"offset": 1e5},
    "outliers": {"outliers": True},
    "ties": {"width": 2, "subspaces": 1, "bits": 4, "allows": True},
}


@pytest.mark.parametrize("case", CASES)
def test_a_scan_finds_the_exact_best_of_what_it_probes(both, case):
    usual = {"width": 11, "subspaces": 4, "bits": 8, "metric": "euclidean", "dtype": "f4"}
    given = usual | {"queries": 4, "scale": 1, "offset": 0} | CASES[case]
    width, subspaces, metric, scale = (given[n] for n in ("width", "subspaces", "metric", "scale"))
    random, real, k = np.random.default_rng(0), np.result_type(given["dtype"], "f4"), 5
    sizes = np.array([[0, 150, 2, 61, 1, 30, 0]])
    rows = embeddings(np, 300, width).astype(real) * scale + given["offset"]
    queries, centres, codes = rows[: given["queries"]], rows[10:17], rows[20 : 20 + sizes.sum()]
    words = (gaussian(1 << given["bits"], width).astype(real) * scale) if subspaces else None
    if given.get("outliers"):
        words[::9] *= 1e6
        queries[0] *= 1e9
    quantizer = Quantizer(METRICS[metric], centres, scale, words, subspaces)
    codes = codes.astype(given["dtype"])
    if subspaces:
        codes = random.integers(
            256, size=(sizes.sum(), *quantizer.code_type(real).shape), dtype="u1"
        )
    probes = np.array([[1, 3, 2], [6, 4, 2], [5, 0, 1], [3, 1, 5]])[: len(queries)]
    ids = np.arange(sizes.sum())
    allowed = ids[ids % 3 > 0] if given.get("allows") else ids

    def scan():
        backend = current()
        piece = Piece.of(quantizer.on(backend), Entries.of([codes, ids], sizes).on(backend))
        piece = piece.allowing(backend.asarray(allowed) if given.get("allows") else None)
        found = piece.found(Probed(backend.asarray(queries), backend.asarray(probes)), k, 1 << 24)
        return to_host(found.costs), to_host(found.ids)

    labels = np.repeat(np.arange(7), sizes[0])
    costs = backend_matrix("cpu", queries, stand_for(quantizer, codes, labels), metric)
    costs *= -1 if metric == "inner_product" else 1
    costs[~((labels == probes[:, :, None]).any(axis=1) & np.isin(ids, allowed))] = np.inf
    lowest = np.sort(costs)[:, :k]
    for found, places in both(scan):
        assert_array_equal(found, lowest)
        assert_array_equal(
            places, np.where(lowest < np.inf, costs.argsort(kind="stable")[:, :k], -1)
        )


def test_digests_of_runs_add_up_however_rows_are_cut(both):
    values = gaussian(700, 5)

    def digests():
        backend = current()
        parts = (
            backend.digest_runs(backend.asarray(values[a:b]), 5 * a, 1500)
            for a, b in ((0, 450), (450, 700))
        )
        (one, two), (rest, three) = parts
        return [int(one), (int(two) + int(rest)) % 2**64, int(three)]

    cpu = get_backend("cpu")
    expected = [cpu.digest(values[row : row + 300], 5 * row) for row in (0, 300, 600)]
    assert both(digests) == [expected, expected]
