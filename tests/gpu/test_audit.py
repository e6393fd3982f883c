"""Every kernel compiles for every supported card, fits it, and keeps float32 free of float64."""

import importlib
import pkgutil
import sys
from functools import cache
from unittest import mock

import dask.config
import numpy as np
import pytest
from scipy import sparse

import distgpu
from benchmarks.benchdata import embeddings
from distgpu.backend.density import Edges, Exits, Partings
from distgpu.backend.links import Links
from distgpu.backend.lists import MEMBERS, Lists, Standing
from distgpu.backend.metrics import DISTANCES, EUCLIDEAN, Terms
from distgpu.backend.precision import FLOAT32
from distgpu.backend.protocol import Csr, Rows
from distgpu.backend.select import count_gpus, get_backend
from distgpu.backend.selection import Neighbours
from distgpu.backend.tsne import Motion, Pace
from distgpu.backend.umap import Pulls
from distgpu.tsne.mesh import Convolution, mesh_over
from distgpu.tsne.repulsion import Repulsion
from tests.gpu.audit import audit, name_of
from tests.gpu.standin import import_backend, interpreting, with_savings

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(count_gpus() > 0, reason="records launches in the interpreter")

# The most shared memory that one program may use, from the CUDA programming guide.
# Code for sm_80 is held to what sm_86 and sm_89 have.
SHARED_KIB = {80: 99, 90: 227, 100: 227, 120: 99}
FINISHES_A_MODEL = "distgpu.backend.gpu.divide:_divide"
"""It runs once for each centre, and not for each row, so it alone may use float64."""


def all_kernels():
    package = import_backend()
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    values = (value for module in modules for value in vars(module).values())
    return {name_of(value) for value in values if isinstance(value, package.launch.Kernel)}


def float32_workload(patch):
    """Reaches every kernel, every row of the tile table, and every branch taken at compile time."""
    for width in (3, 128, 200, 600):
        X = embeddings(np, 8, width)
        distgpu.nearest(X, X)
    distgpu.nearest(X.astype(np.float16), X, "inner_product", "split")
    for width, dtype in (128, np.int8), (600, np.uint8):
        X = np.eye(8, width, dtype=dtype)
        distgpu.nearest(X, X)
    X = embeddings(np, 40, 600)
    get_backend("gpu").digest(X, 0)
    distgpu.KMeans(3, "cosine", X[:3], max_iter=3).fit(X, sample_weight=np.ones(40))
    for shortlists in (False, True):
        with_savings(patch, shortlists=shortlists)
        distgpu.KMeans(8, init=X[:8, :3], max_iter=3).fit(X[:, :3])


def matrix_workload(everything):
    """Every kernel, with its largest tiles. The arithmetic is the same on all cards."""
    X = np.eye(4, 600, dtype=np.float32)
    distgpu.pairwise_distances(X)
    distgpu.pairwise_distances(X[:, :4], metric="manhattan")
    distgpu.pairwise_distances(sparse.csr_array(X), metric="jensenshannon")
    distgpu.pairwise_distances(X[:, :128], metric="dice")
    with mock.patch("distgpu.backend.gpu.sparse_postings.MANY", 0):
        distgpu.pairwise_distances(sparse.csr_array(X[[0, 0, 1]]), metric="chebyshev")
    distgpu.pairwise_distances(X[:, :4])
    if everything:
        with mock.patch("distgpu.backend.gpu.sparse_merge.LONG_ROW", 1):
            distgpu.pairwise_distances(sparse.csr_array(X[:1]))
        for metric, width in ("poly", 24), ("sigmoid", 32), ("rbf", 128):
            distgpu.pairwise_kernels(X[:, :width], metric=metric)
        with mock.patch.object(sys.modules["distgpu.backend.gpu.sum_terms"], "THIN", 0):
            for metric, distance in DISTANCES.items():
                if isinstance(distance.measure, Terms):
                    distgpu.pairwise_distances(X[:, :4], metric=metric, p=3)
            distgpu.pairwise_distances(X[:, :4], metric="minkowski", p=2.5)


def neighbour_workload(patch, everything):
    patch(sys.modules["distgpu.backend.gpu.top_k"], "FEW_PRODUCTS", 0)
    backend, X = get_backend("gpu"), embeddings(np, 300, 600)
    for rows in X[:, :200].copy(), X:
        distgpu.knn(rows[:3], rows, 2)
    if everything:
        patch(sys.modules["distgpu.backend.gpu.top_k"], "SKETCHED_VALUES", 0)
        distgpu.knn(X[:3], X, 2)
    rows, ids = Rows(X, FLOAT32), np.arange(300, dtype=np.int32)
    standing = Standing(ids, ids[:, None], np.ones(300, np.float32))
    list(backend.local_join(rows, standing, ids[None, :MEMBERS], EUCLIDEAN, 1 << 20))
    costs, entries = np.ones((1, 1), np.float32), np.ones((1, 1), int)
    backend.merge_lists(Lists(costs, entries), np.zeros(1, int), Neighbours(costs, entries))


def index_workload():
    X = embeddings(np, 16, 128)
    coded = distgpu.IVFPQ(1, 4, 4, "inner_product")
    with dask.config.set({"distgpu.backend": "cpu"}):
        coded.train(X)
    coded.add(X).search(np.tile(X, (5, 1)), 1, allow=[0])


def graph_index_workload():
    backend, ids = get_backend("gpu"), np.zeros((1, 1), np.int32)
    rows, links = Rows(embeddings(np, 1, 200), FLOAT32), Links(ids, ids, ids[0], 0, 0)
    backend.prune(rows, Neighbours(np.ones((1, 1), np.float32), ids.astype(int)), 1, EUCLIDEAN)
    backend.first_distinct(ids, 1)
    backend.beam_search(rows, rows, links, 1, 1, EUCLIDEAN)


def spectral_workload():
    x, matrix = (
        np.ones((1, 4), np.float32),
        Csr(np.arange(2), np.zeros(1, np.int32), np.ones(1, "f4")),
    )
    get_backend("gpu").spmm(matrix, x, x, x, x[0])


def hdbscan_workload():
    density, ones = get_backend("gpu").density, np.ones((1, 1), np.float32)
    density.lightest_edges(Edges(np.zeros((1, 1), np.int32), ones), np.zeros(1, np.int32), 1)
    density.least_in_runs(ones, np.arange(2))
    first = np.zeros(1, np.int32)
    density.memberships(Partings(ones, first, ones[0], ones[0]), Exits(first, ones[0]), ones, True)


def umap_workload():
    operations, x = get_backend("gpu").umap, np.ones((1, 5), np.float32)
    operations.bandwidths(x[:, :2].copy())
    pulls = Pulls(np.arange(2), np.zeros(1, np.int32), x[0], x[0], np.zeros(1, np.uint32), 1)
    operations.epoch(x, x, pulls, x[0], 5, 1)


def tsne_workload():
    backend, positions = get_backend("gpu"), np.eye(2, dtype=np.float32)
    affinities = Csr(np.arange(3), np.int32([1, 0]), np.float32([0.5, 0.5]))
    attraction = backend.tsne.attract(affinities, positions, np.empty(2, np.float32))
    Convolution(backend)(positions, mesh_over(*backend.tsne.ends(positions)))
    repulsion = Repulsion(backend, "exact", 0)(positions, 0, 1)
    backend.tsne.move(Motion(*np.stack([positions] * 3)), attraction, repulsion, Pace(1, 0, 1))


def svm_workload():
    svm, ids = get_backend("gpu").svm, np.zeros(1, np.int64)
    lines, slots = np.zeros((1, 1), np.float32), ids.astype(np.int32)
    room, barred = np.zeros((2, 2, 1), np.float32)
    changes, _ = svm.descend(svm.WorkingSet(ids, slots, room), lines, lines[0], barred, 1.0, 1)
    svm.add_lines(room[:, None], changes, Csr(np.arange(2), slots, changes), lines)


@cache
def recorded_launches(is_hopper):
    """All the other cards have the same tiles, and so the same launches."""
    with (
        interpreting(90 if is_hopper else 80) as launches,
        dask.config.set({"distgpu.backend": "gpu"}),
        pytest.MonkeyPatch.context() as patches,
    ):
        float32_workload(patches.setattr)
        neighbour_workload(patches.setattr, everything=is_hopper)
        graph_index_workload()
        index_workload()
        spectral_workload()
        tsne_workload()
        hdbscan_workload()
        umap_workload()
        svm_workload()
        matrix_workload(everything=is_hopper)
    get_backend.cache_clear()
    return launches


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_float32_kernels(architecture):
    reports = audit(architecture, recorded_launches(architecture == 90))

    assert {report.kernel for report in reports} == all_kernels(), "add it to the workload"
    for report in reports:
        assert not report.float64_instructions or report.kernel == FINISHES_A_MODEL, report
        assert report.shared_bytes <= SHARED_KIB[architecture] << 10, report
        assert report.extra_parameters == len(import_backend().launch.SCRATCH_POINTERS), report


def test_the_audit_catches_a_planted_float64():
    import_backend()
    from tests.gpu.planted import third

    kinds = [(np.dtype(np.float32), True)]
    planted, clean = audit(90, [(third, kinds, {"WIDEN": True}), (third, kinds, {"WIDEN": False})])
    assert planted.float64_instructions
    assert not clean.float64_instructions
