"""Selecting a Dataset's rows, and writing and finding their ids."""

import itertools
import os
import threading
import time
from pathlib import Path

import dask.array as da
import dask.config
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import distgpu
from distgpu.formats import parquet_folder
from distgpu.formats.stage_remote import RemoteStage
from distgpu.runtime import exporting, id_lookup
from tests.formats import writers
from tests.formats.conftest import bucket, folder, s3_server, small_pieces  # noqa: F401
from tests.formats.helpers import files, overwrite
from tests.oracles import store

pytestmark = pytest.mark.usefixtures("small_pieces")

N = 9000
X = np.random.default_rng(0).standard_normal((N, 3)).astype(np.float32)
IDS = np.array([f"doc-{row}" for row in range(N)], object)
KEEP = X[:, 0] > 0.3


@pytest.fixture
def stored(tmp_path, small_pieces):  # noqa: F811
    (tmp_path / "in").mkdir()
    for number, own in enumerate([slice(5000), slice(5000, N)]):
        writers.parquet(tmp_path / f"in/{number}.parquet", X[own], IDS[own], "list", group=700)
    return distgpu.open(tmp_path / "in", id_column="id")


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(exporting, "PART_BYTES", 400_000)
    monkeypatch.setattr(id_lookup, "TASK_BYTES", 400_000)


@st.composite
def selections(draw, n_rows):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    kinds = [
        st.slices(n_rows),
        st.sampled_from([0, 0.001, 0.5, 1]).map(lambda share: rng.random(n_rows) < share),
    ]
    if n_rows:
        numbers = st.integers(0, 300).map(lambda size: rng.integers(-n_rows, n_rows, size))
        kinds += [numbers, numbers.map(lambda own: np.unique(own % n_rows).tolist())]
    return draw(st.one_of(kinds))


@given(data=st.data())
def test_selections_of_selections_are_numpys(stored, tmp_path, data):
    np.save(tmp_path / "x.npy", X)
    rows, raw, numbers = stored, distgpu.open(tmp_path / "x.npy"), np.arange(N)
    for _ in range(data.draw(st.integers(1, 3))):
        chosen = data.draw(selections(len(numbers)))
        rows, raw, numbers = rows[chosen], raw[chosen], numbers[chosen]
    assert_array_equal(rows, X[numbers])
    assert_array_equal(rows.ids.read_here(), IDS[numbers])
    assert_array_equal(raw.read_here(), X[numbers])
    assert_array_equal(raw.identity()[1].read_here(), numbers)
    assert [row for piece in rows.pieces() for row in piece] == list(range(len(numbers)))


def test_a_selection_may_be_lazy(stored, tmp_path):
    numbers, path = np.flatnonzero(KEEP), store(tmp_path / "keep", KEEP, 1001)
    lazy = da.from_array(KEEP, 1001)
    for chosen in [lazy, path, distgpu.open(path), da.flatnonzero(lazy), pd.Series(KEEP)]:
        assert_array_equal(stored[chosen].ids, IDS[numbers])
    assert_array_equal(stored[3:][lazy[3:]].to_dask(), X[3:][KEEP[3:]])
    assert_array_equal(stored[5:][range(10, 0, -3)], X[5:][10:0:-3])


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (3, "takes a slice, a mask"),
        ((slice(None), 0), "Choose columns"),
        ([0.5], "not float64"),
        (KEEP[1:], "8,999 values, and the Dataset 9,000 rows"),
        ([0, N], "no row 9,000"),
        (np.array([2**64 - 1], np.uint64), "no row 18,"),
        (np.ma.masked_all(3, int), "masked values"),
    ],
)
def test_bad_selections(stored, chosen, message):
    with pytest.raises(ValueError, match=message):
        stored[chosen]


def test_a_stored_selection_is_not_mistaken_for_row_numbers(stored, tmp_path):
    for values, message in (KEEP.astype(np.int8), "as booleans"), ([3, -1], "-1 in row 1"):
        np.save(tmp_path / "rows.npy", values)
        with pytest.raises(ValueError, match=message):
            stored[tmp_path / "rows.npy"]


def test_an_error_names_a_selected_rows_own_place(tmp_path):
    np.save(tmp_path / "x.npy", np.where(np.arange(N)[:, None] == 8000, np.nan, X))
    with pytest.raises(ValueError, match=r"in row 4,000 \(.*x.npy, row 8,000\)"):
        distgpu.KMeans(2).fit(distgpu.open(tmp_path / "x.npy")[::2])


@pytest.mark.parametrize("task_bytes", [10**8, 400_000, 60_000])
def test_row_numbers_become_ids(stored, monkeypatch, task_bytes):
    monkeypatch.setattr(id_lookup, "TASK_BYTES", task_bytes)
    monkeypatch.setattr(id_lookup, "FAN_OUT", 3)
    numbers = np.random.default_rng(0).integers(-1, KEEP.sum(), (1500, 4))
    numbers[:500] = -1
    expected = np.where(numbers < 0, None, IDS[KEEP][numbers])
    assert stored[KEEP].ids_of(da.from_array(numbers, 400)).compute().tolist() == expected.tolist()
    assert stored[KEEP].ids_of(numbers[:, 0]).compute().tolist() == expected[:, 0].tolist()


def test_without_ids_a_row_is_known_by_its_first_number(tmp_path):
    kept = distgpu.open(store(tmp_path / "x", X))[10:][KEEP[10:]]
    numbers = 10 + np.flatnonzero(KEEP[10:])
    assert kept.ids is None
    assert kept.ids_of([2, -1]).compute().tolist() == [numbers[2], None]
    assert np.asarray(kept.ids_of([-1])).tolist() == [-1]
    for bad in len(kept), -2:
        with pytest.raises(ValueError, match=f"rows has {bad:,} in row 1"):
            kept.ids_of([0, bad]).compute()
    kept.to_parquet(tmp_path / "out")
    assert pq.read_table(tmp_path / "out").to_pydict() == {"row": numbers.tolist()}


def test_a_lookups_tasks_do_not_grow_as_the_square(tmp_path, monkeypatch):
    monkeypatch.setattr(id_lookup, "TASK_BYTES", 8 * 35)
    rows = distgpu.open(store(tmp_path / "x", X))
    assert len(rows.ids_of(np.arange(N)[: 35 * 256]).dask) < 256**2 / 2


def test_a_lookups_tasks_hold_no_more_with_many_neighbours(tmp_path, monkeypatch):
    def answer(ids, first, asked):
        sizes.append(asked.addresses.nbytes)
        return original(ids, first, asked)

    sizes, original, near = [], id_lookup._answer, np.arange(20 * N).reshape(N, 20) % N
    monkeypatch.setattr(id_lookup, "_answer", answer)
    np.save(tmp_path / "x.npy", X)
    assert_array_equal(
        distgpu.open(tmp_path / "x.npy").ids_of(near).compute(scheduler="sync"), near
    )
    assert max(sizes) <= id_lookup.TASK_BYTES


def test_results_are_written_beside_their_ids(stored, folder):  # noqa: F811
    labels, near = np.arange(N, dtype=np.int32), np.arange(2 * N).reshape(N, 2) % (N + 1) - 1
    stored.to_parquet(
        f"{folder}/out",
        label=da.from_array(labels, 777),
        keep=KEEP,
        vector=stored,
        near=stored.ids_of(near),
        folder=IDS.astype(str),
    )
    written = files(f"{folder}/out")
    assert len(written) > 1
    table = pa.concat_tables(pq.read_table(pa.BufferReader(written[n])) for n in sorted(written))
    assert table.to_pydict() == {
        "id": IDS.tolist(),
        "label": labels.tolist(),
        "keep": KEEP.tolist(),
        "vector": X.tolist(),
        "near": np.where(near < 0, None, IDS[near]).tolist(),
        "folder": IDS.tolist(),
    }
    assert table["label"].type == pa.int32()
    assert_array_equal(distgpu.open(f"{folder}/out", "vector", "id").ids, IDS)


def test_a_folder_is_replaced_whole_or_not_at_all(stored, folder):  # noqa: F811
    def failing(chunk):
        if chunk.size and chunk[-1] == N - 1:
            raise RuntimeError("the last chunk")
        return chunk

    out = f"{folder}/out"
    stored.to_parquet(out, label=np.arange(N))
    before = files(out)
    with pytest.raises(RuntimeError, match="the last chunk"):
        stored.to_parquet(out, label=da.arange(N, chunks=500).map_blocks(failing))
    assert files(out) == before
    for columns, message in [({"a": KEEP[1:]}, "a has shape"), ({"id": KEEP}, "another name")]:
        with pytest.raises(ValueError, match=message):
            stored.to_parquet(out, **columns)
    earlier = distgpu.open(out, "label", "id")[:7]
    for rows, label in (earlier[::2], np.arange(4)), (stored[:7], earlier):
        with pytest.raises(ValueError, match="from which these rows are read"):
            rows.to_parquet(out, label=label)
    stored[:7].to_parquet(out, again=np.arange(7))
    assert_array_equal(distgpu.open(out, "again"), np.arange(7))
    overwrite(f"{out}/part-00000.parquet", b"the user's")
    with pytest.raises(ValueError, match=r"holds part-00000\.parquet, which distgpu did not write"):
        stored.to_parquet(out)
    assert len(files(out)) == 2


def test_a_failed_write_waits_for_the_parts_under_way(stored, tmp_path, monkeypatch):
    begun, ended = threading.Event(), []

    def write(writer, index, columns):
        if next(calls) == 0:
            begun.wait()
            raise RuntimeError("the first part")
        begun.set()
        time.sleep(0.05)
        ended.append(Path(writer.stage.url).exists())

    calls = itertools.count()
    monkeypatch.setattr(parquet_folder.PartWriter, "write", write)
    with dask.config.set(num_workers=2), pytest.raises(RuntimeError, match="the first part"):
        stored.to_parquet(tmp_path / "out")
    assert ended and all(ended)


def test_a_folder_that_is_half_copied_on_s3_is_read_whole(stored, bucket, monkeypatch):  # noqa: F811
    def dying(stage, name, *new_name):
        return 1 / 0 if name.startswith("part-00001") else copy_out(stage, name, *new_name)

    copy_out = RemoteStage._copy_out
    with monkeypatch.context() as patch, pytest.raises(OSError, match="ZeroDivisionError"):
        patch.setattr(parquet_folder._RemoteParts, "_copy_out", dying)
        stored.to_parquet(f"{bucket}/out")
    assert "incomplete.distgpu.parquet" in files(f"{bucket}/out")
    assert len(distgpu.open(f"{bucket}/out/*.parquet", "id")) == N
    assert_array_equal(distgpu.open(f"{bucket}/out", "id"), IDS)
    stored[:5].to_parquet(f"{bucket}/out")
    assert list(files(f"{bucket}/out")) == ["part-00000.distgpu.parquet"]


def test_wide_results_do_not_make_a_part_as_long_as_a_row_group(stored, tmp_path):
    stored[:700].to_parquet(tmp_path / "out", wide=np.zeros((700, 300)))
    sizes = [pq.read_metadata(part).num_rows for part in (tmp_path / "out").iterdir()]
    assert sum(sizes) == 700 and max(sizes) * 300 * 8 <= exporting.PART_BYTES


def test_nullable_integers_keep_their_digits(stored, tmp_path):
    stored[:2].to_parquet(tmp_path / "out", parent=pd.Series([2**60 + 1, None], dtype="Int64"))
    assert pq.read_table(tmp_path / "out")["parent"].to_pylist() == [2**60 + 1, None]


def test_results_are_not_written_among_their_rows(stored, tmp_path):
    for rows in stored[KEEP], distgpu.open(tmp_path / "in/*.parquet"):
        with pytest.raises(ValueError, match="from which these rows are read"):
            rows.to_parquet(tmp_path / "in/kept.parquet", vector=rows)
    rows[:1].to_parquet(tmp_path / "in/kept")


def test_an_empty_selection_is_written_too(stored, tmp_path):
    stored[[]].to_parquet(tmp_path / "out", near=stored.ids_of(np.empty((0, 2), int)))
    assert pq.read_table(tmp_path / "out").to_pydict() == {"id": [], "near": []}


def test_on_a_cluster_the_client_reads_no_row_and_no_id(stored, client, tmp_path, monkeypatch):
    monkeypatch.setattr("distgpu.formats.column_rows.ColumnRows._copy", None)
    _, nearest = distgpu.nearest(stored, X[:5])
    kept = stored[nearest > 0]
    model = distgpu.KMeans(4, max_iter=2).fit(kept)
    kept.to_parquet(tmp_path / "out", label=model.labels_, some=kept.ids_of(model.labels_ - 1))
    mask = nearest.compute() > 0
    labels = distgpu.KMeans(4, max_iter=2).fit(X[mask]).labels_
    assert pq.read_table(tmp_path / "out").to_pydict() == {
        "id": IDS[mask].tolist(),
        "label": labels.tolist(),
        "some": np.where(labels, IDS[mask][labels - 1], None).tolist(),
    }


def test_the_workers_count_the_rows_of_large_text(client, tmp_path, monkeypatch):
    writers.csv(tmp_path / "x.csv", X[:50], IDS[:50])
    monkeypatch.setattr("distgpu.formats.opening.MOST_TEXT_HERE", 100)
    monkeypatch.setattr("distgpu.formats.csv_rows.survey", None)
    assert_array_equal(distgpu.open(tmp_path / "x.csv", dtype="float32"), X[:50])


def test_an_index_reopens_its_files_and_numbers_rows_with_string_ids(stored, tmp_path):
    kept = stored[100:][store(tmp_path / "keep", KEEP[100:])][5:]
    distgpu.IVFPQ(4, 3, 4).fit(kept).save(tmp_path / "index")
    _, found = distgpu.load(tmp_path / "index").search(kept[:20].read_here(), 1, refine=200)
    assert kept.ids_of(found).compute().ravel().tolist() == IDS[100:][KEEP[100:]][5:25].tolist()


class Here:
    """Fails a partition that is computed in the process that made this."""

    def __init__(self):
        self.process = os.getpid()

    def __call__(self, part):
        assert os.getpid() != self.process
        return part


def test_a_dask_dataframe_stays_on_the_workers(client):
    frame = dd.from_pandas(pd.DataFrame(X).assign(name=IDS), npartitions=4)
    frame = frame[frame[0] > 0.3].map_partitions(Here(), meta=frame._meta)
    expected = distgpu.nearest(X[KEEP], X[:9])
    for own in frame, frame.persist():
        assert_array_equal(da.compute(*distgpu.nearest(own, X[:9])), expected)
    shuffled = frame.rename(columns=str).sort_values("1", shuffle_method="p2p")
    _, found = distgpu.nearest(shuffled, X[:9])
    assert_array_equal(found, expected[1][X[KEEP, 1].argsort()])
    with pytest.raises(ValueError, match="persisted or shuffled"):
        distgpu.open(shuffled, id_column="name")
    rows = distgpu.open(frame, id_column="name")
    assert_array_equal(rows.ids_of(distgpu.knn(X[KEEP][:3], rows, 1)[1][:, 0]), IDS[KEEP][:3])


def test_a_dask_dataframe_follows_a_tables_rules(stored, tmp_path):
    frame = dd.read_parquet(tmp_path / "in")
    for own in frame, frame["vector"]:
        assert_array_equal(da.compute(*distgpu.nearest(own, X[:9])), distgpu.nearest(X, X[:9]))
    assert_array_equal(stored[frame["note"] == "a"].ids, IDS[::2])
    kept = distgpu.open(frame, id_column="id")[KEEP]
    assert_array_equal(kept, X[KEEP])
    assert_array_equal(kept.ids, IDS[KEEP])
    wide = dd.from_pandas(pd.DataFrame(X).assign(label=1), npartitions=2)
    with pytest.raises(ValueError, match="'label' may not belong"):
        distgpu.nearest(wide, X[:9])
