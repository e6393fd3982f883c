"""Faiss, searching an exported index, finds what our own search does."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distgpu
from distgpu import IVFFlat
from distgpu.formats.location import Location
from distgpu.formats.stage_local import LocalStage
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


def test_an_export_spares_the_lists_of_a_renamed_index_and_clears_dead_drafts(tmp_path):
    index, path = small_pq().fit(X[:400]), tmp_path / "index.faiss"
    index.to_faiss(path, 3, on_disk=True)
    earlier = path.rename(tmp_path / "earlier.faiss")
    killed = Path(LocalStage(Location.of(path), "0" * 32).folder.url)
    killed.mkdir(parents=True)
    (killed / "draft.ivfdata").touch()
    index.to_faiss(path, on_disk=True)
    assert_faiss_agrees(index, faiss.read_index(str(earlier)), 3)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == 2 * [".faiss"] + 2 * [".ivfdata"]


@pytest.mark.parametrize("make", [small_pq, IVFFlat, distgpu.GraphIndex])
def test_rows_whose_distances_float32_cannot_hold_are_refused(make, tmp_path):
    rows = X[:100].copy()
    for scale in 1e-25, 1e25:
        with pytest.raises(ValueError, match=r"about \de[-+]2\d.*float32"):
            make().fit(rows * scale).to_faiss(tmp_path / "index.faiss")
    assert not any(tmp_path.iterdir())
    index = make(metric="inner_product").fit(rows * 1e25)
    found = exported(index, tmp_path / "index.faiss").search(QUERIES, 1)[0]
    assert_allclose(found, index.search(QUERIES, 1)[0], rtol=1e-4)
    rows[7] *= 1e25
    assert exported(make().train(X).add(rows), tmp_path / "index.faiss").ntotal == 100


def test_an_export_to_a_url(tmp_path):
    import fsspec

    index = small_pq(pq_dim=12).fit(X)
    index.to_faiss(url := f"memory://{tmp_path.name}/index.faiss", on_disk=True)
    index.to_faiss(url, 3)
    assert len(fsspec.open_files(f"{url}*")) == 1
    with fsspec.open(url) as file:
        assert_faiss_agrees(index, faiss.deserialize_index(np.frombuffer(file.read(), "u1")), 3)
