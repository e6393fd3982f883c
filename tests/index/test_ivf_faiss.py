"""Faiss, searching an exported index, finds what our own search does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distgpu
from distgpu import IVFFlat
from distgpu.index.ivf import export
from tests.index.test_ivf import QUERIES, X, small_pq

faiss = pytest.importorskip("faiss")

METRICS = "euclidean", "cosine", "inner_product"


def assert_faiss_agrees(index, served, n_probes, k=10):
    """Another id may stand at a place only if it is as near, but for rounding."""
    (distances, ids), (theirs, their_ids) = (
        index.search(QUERIES, 40, n_probes),
        served.search(QUERIES, k),
    )
    ours = {"euclidean": distances**2, "cosine": 2 * distances}.get(index.metric, distances)
    assert_allclose(theirs, ours[:, :k], rtol=1e-4, atol=1e-5)
    is_same = their_ids[:, :, None] == ids[:, None]
    assert is_same.any(axis=2).all()
    assert_allclose(
        np.take_along_axis(ours, is_same.argmax(axis=2), 1), theirs, rtol=1e-4, atol=1e-5
    )
    assert served.ntotal == index.n_rows_


def exported(index, path, *args, **options):
    index.to_faiss(path, *args, **options)
    return faiss.read_index(str(path))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("bits", "pq_dim", "opq"),
    [(4, 12, False), (5, 7, False), (6, 9, True), (7, 24, False), (8, 8, True)],
)
def test_codes(backend, metric, bits, pq_dim, opq, tmp_path):
    index = small_pq(metric=metric, pq_bits=bits, pq_dim=pq_dim, opq=opq).fit(
        X[:1200], 3 * np.arange(1200)
    )
    assert_faiss_agrees(index, exported(index, tmp_path / "index.faiss", 3), 3)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_whole_rows(backend, metric, dtype, tmp_path):
    rows = X.astype(dtype)
    rows[11] = 0
    index = IVFFlat(50, metric, max_iter=3).fit(rows)
    served = exported(index, tmp_path / "index.faiss")
    assert faiss.extract_index_ivf(served).nprobe == 32
    assert_faiss_agrees(index, served, 32)


def test_faiss_gives_a_row_that_it_adds_our_code(tmp_path):
    served = exported(small_pq(pq_dim=7, pq_bits=5, opq=True).train(X), tmp_path / "index.faiss", 3)
    served.add(X)
    assert_faiss_agrees(small_pq(pq_dim=7, pq_bits=5, opq=True).fit(X), served, 3)


def test_lists_larger_than_memory_go_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "host_room", lambda: 1000)
    monkeypatch.setattr(export, "STRETCH_BYTES", 3000)
    small_pq(pq_dim=13).fit(X[:2500]).add(X[2500:]).save(tmp_path / "index")
    index, path = distgpu.load(tmp_path / "index"), tmp_path / "serving" / "index.faiss"
    index.to_faiss(path)
    served = exported(index, path, 3)
    lists = faiss.downcast_InvertedLists(faiss.extract_index_ivf(served).invlists)
    assert isinstance(lists, faiss.OnDiskInvertedLists)
    assert_faiss_agrees(index, served, 3)
    assert sorted(file.suffix for file in path.parent.iterdir()) == [".faiss", ".ivfdata"]

    moved = path.parent.rename(tmp_path / "moved") / path.name
    assert_faiss_agrees(index, faiss.read_index(str(moved), faiss.IO_FLAG_ONDISK_SAME_DIR), 3)
    index.to_faiss(moved, on_disk=False)
    assert list(moved.parent.iterdir()) == [moved]


def test_a_failed_export_leaves_the_earlier_file(tmp_path, monkeypatch):
    index, path = small_pq().fit(X), tmp_path / "index.faiss"
    expected = exported(index, path, on_disk=True).search(QUERIES, 3)[1]
    files = set(tmp_path.iterdir())
    monkeypatch.setattr(faiss, "write_index", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        index.to_faiss(path, 1, on_disk=True)
    assert set(tmp_path.iterdir()) == files
    assert_array_equal(faiss.read_index(str(path)).search(QUERIES, 3)[1], expected)
    with pytest.raises(ValueError, match="is a folder"):
        index.to_faiss(tmp_path)


def test_an_export_to_a_url(tmp_path):
    import fsspec

    index = small_pq(pq_dim=12).fit(X)
    index.to_faiss(url := f"memory://{tmp_path.name}/index.faiss", 3)
    with fsspec.open(url) as file:
        assert_faiss_agrees(index, faiss.deserialize_index(np.frombuffer(file.read(), "u1")), 3)
