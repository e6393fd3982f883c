"""From tables to tables: patterns, selections, and ids that travel with the rows."""

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

import distgpu
from distgpu.runtime.dataset import Dataset
from tests.formats.conftest import bucket, s3_server  # noqa: F401
from tests.workflow.helpers import FIT, ran, read_array, write_array, write_workflow

NAMES = np.array([f"doc é{row}" for row in range(600)], object)
NUMBERS = 10**15 + 7 * np.arange(600)
TABLE = {"path": "docs/*.parquet", "column": "vector", "id_column": "name"}
KEPT = TABLE | {"rows": "$dedup.keep"}
DEDUP = {"name": "dedup", "run": "find_duplicates", "data": TABLE, "threshold": 0.9999}
GRAPH = {"name": "graph", "run": "knn_graph", "data": KEPT, "k": 2}
INDEX = {"name": "index", "run": "ivf_flat", "data": KEPT, "n_lists": 3}
SEARCH = {
    "name": "found",
    "run": "search",
    "model": "$index",
    "data": TABLE,
    "k": 150,
    "n_probes": 1,
}
IDS_OF = {"name": "named", "run": "ids_of", "rows": "$graph.indices", "parquet": "named"}


def write_part(path, rows, own):
    columns = {"name": NAMES[own], "number": NUMBERS[own], "vector": list(rows[own])}
    with fsspec.open(str(path), "wb") as file:
        pq.write_table(pa.table(columns), file)


@pytest.fixture
def keep(tmp_path, rows):
    """The rows as three files whose names sort wrongly as text, and which of them repeat none."""
    for part, start in (1, 0), (2, 200), (10, 400):
        write_part(tmp_path / f"docs/part-{part}.parquet", rows, slice(start, start + 200))
    return ~np.tril(1 - cdist(rows, rows, "cosine") >= DEDUP["threshold"], -1).any(axis=1)


def table(path):
    return pq.read_table(path).to_pydict()


def looked_up(ids, numbers):
    return np.where(numbers < 0, None, ids[numbers]).tolist()


@pytest.mark.parametrize(
    ("column", "ids"), [("name", NAMES), ("number", NUMBERS), (None, np.arange(600))]
)
def test_every_table_has_the_ids_of_its_rows_and_of_their_neighbours(
    tmp_path, rows, keep, column, ids
):
    whole, key = TABLE | {"id_column": column}, column or "row"
    kept = whole | {"rows": "$dedup.keep"}
    steps = [
        DEDUP | {"data": whole},
        GRAPH | {"data": kept},
        FIT | {"data": "$graph.distances"},
        {"name": "near", "run": "knn", "queries": whole, "data": kept, "k": 1},
        INDEX | {"data": kept},
        SEARCH | {"data": whole},
        IDS_OF,
    ]
    distgpu.run(write_workflow(tmp_path, *(step | {"parquet": step["name"]} for step in steps)))
    dedup, graph, clusters, near, index, found, named = (table(tmp_path / s["name"]) for s in steps)
    assert 100 < keep.sum() < 590
    assert dedup[key] == near[key] == found[key] == ids.tolist()
    assert graph[key] == clusters[key] == index[key] == named[key] == ids[keep].tolist()

    assert dedup["keep"] == keep.tolist()
    assert dedup["duplicate_of"] == looked_up(ids, read_array(tmp_path / "out/dedup/duplicate_of"))
    order = np.argsort(cdist(rows, rows[keep]), axis=1)
    assert graph["neighbors"] == named["ids"] == ids[keep][order[keep, 1:3]].tolist()
    assert near["neighbors"] == ids[keep][order[:, :1]].tolist()
    assert clusters["labels"] == read_array(tmp_path / "out/clusters/labels").tolist()
    expected = distgpu.IVFFlat(3).fit(rows[keep]).search(rows, 150, 1)[1]
    assert (expected < 0).any()
    assert found["neighbors"] == looked_up(ids[keep], expected)
    served = np.where(expected < 0, -1, np.array(index["index_id"])[expected])
    assert_array_equal(read_array(tmp_path / "out/found/ids"), served)


def test_selections_follow_one_another(tmp_path, rows, keep):
    write_array(tmp_path / "some.zarr", some := np.array([599, 3, 3, 250]))
    again = DEDUP | {"name": "again", "data": KEPT, "threshold": 0.999}
    steps = [
        FIT | {"data": TABLE | {"rows": "$again.keep"}, "parquet": "twice"},
        FIT | {"name": "few", "data": TABLE | {"rows": "some.zarr"}, "parquet": "few"},
        FIT
        | {
            "name": "heavy",
            "data": KEPT,
            "sample_weight": {"path": "$dedup.keep", "rows": "$dedup.keep"},
        },
    ]
    results = distgpu.run(write_workflow(tmp_path, DEDUP, again, *steps))
    second = distgpu.find_duplicates(rows[keep], 0.999).keep
    assert table(tmp_path / "twice")["name"] == NAMES[keep][second].tolist()
    assert table(tmp_path / "few")["name"] == NAMES[some].tolist()
    assert pq.read_table(tmp_path / "few")["labels"].type == pa.int64()  # to join with a `row`
    assert results["heavy"].inertia_ == distgpu.KMeans(3).fit(rows[keep]).inertia_


def test_a_list_keeps_its_order_and_added_rows_count_on(tmp_path, rows, keep):
    paths = ["docs/part-10.parquet", "docs/part-[1].parquet"]
    index = INDEX | {"data": TABLE | {"path": paths}, "parquet": "first"}
    more = {"name": "more", "run": "add", "model": "$index", "parquet": "second"}
    more["data"] = TABLE | {"path": "docs/part-2.parquet"}
    named = IDS_OF | {"rows": "$found.ids", "column": "nearest"}
    named["data"] = TABLE | {"path": [*paths, "docs/part-2.parquet"]}
    distgpu.run(write_workflow(tmp_path, index, more, SEARCH | {"model": "$more", "k": 1}, named))
    assert table(tmp_path / "first")["name"] == [*NAMES[400:], *NAMES[:200]]
    assert table(tmp_path / "second")["index_id"] == list(range(400, 600))
    assert table(tmp_path / "named") == {"name": [*NAMES], "nearest": NAMES[:, None].tolist()}


def test_a_change_of_files_or_of_an_export_runs_a_step_again(tmp_path, rows, keep):
    (folder := tmp_path / "[a] b").mkdir()
    (tmp_path / "docs").rename(folder / "docs")
    file = write_workflow(folder, FIT | {"data": TABLE, "parquet": "labels"})
    assert (ran(file), ran(file)) == (["clusters"], [])
    for change, count in [
        (lambda: write_part(folder / "docs/part-11.parquet", rows, slice(5)), 605),
        ((folder / "docs/part-2.parquet").unlink, 405),
        (lambda: next((folder / "labels").iterdir()).unlink(), 405),
    ]:
        change()
        assert (ran(file), ran(file)) == (["clusters"], [])
        assert len(table(folder / "labels")["name"]) == count


def test_from_s3_to_s3(tmp_path, rows, keep, bucket):  # noqa: F811
    s3 = fsspec.filesystem("s3")
    s3.put(str(tmp_path / "docs"), f"{bucket}/docs", recursive=True)
    options = {"storage_options": {"key": "dummy-key", "secret": "hunter2"}}
    data = TABLE | {"path": f"{bucket}/docs/*.parquet"} | options
    step = FIT | {"data": data, "parquet": {"path": f"{bucket}/labels"} | options}
    file = write_workflow(tmp_path, step, output={"path": f"{bucket}/out"} | options)
    assert (ran(file), ran(file)) == (["clusters"], [])
    write_part(
        f"{bucket}/docs/part-1.parquet", rows := np.vstack([-rows[:200], rows[200:]]), slice(200)
    )
    assert ran(file) == ["clusters"]

    s3.invalidate_cache()
    expected, labels = (
        distgpu.KMeans(3).fit(rows),
        pq.read_table(f"{bucket[5:]}/labels", filesystem=s3),
    )
    assert labels.select(["name", "labels"]).to_pydict() == {
        "name": [*NAMES],
        "labels": [*expected.labels_],
    }
    assert_array_equal(
        distgpu.load(f"{bucket}/out/clusters").cluster_centers_, expected.cluster_centers_
    )
    for name in "run.json", "report.html", ".finished/clusters.json":
        text = s3.cat(f"{bucket}/out/{name}").decode()
        assert bucket in text and "hunter2" not in text and "dummy-key" not in text


@pytest.mark.parametrize("step", [FIT, INDEX, GRAPH], ids=["a fit", "an index", "a graph"])
def test_a_null_id_is_met_before_any_step_unless_its_row_is_left_out(tmp_path, rows, step):
    names = pa.array(NAMES, mask=np.arange(600) == 432)
    pq.write_table(pa.table({"name": names, "vector": list(rows)}), tmp_path / "x.parquet")
    data, step = TABLE | {"path": "x.parquet"}, step | {"parquet": "written"}
    file = write_workflow(tmp_path, FIT | {"name": "first"}, step | {"data": data})
    with pytest.warns(UserWarning, match=r"1 id\(s\) are null, the first in .*x.parquet"):
        with pytest.raises(ValueError, match=rf"step {step['name']}: Row 432 of .* has a null"):
            distgpu.run(file)
        assert not (tmp_path / "out/first").exists()
        np.save(tmp_path / "some.npy", np.arange(400, 600, 3))
        distgpu.run(write_workflow(tmp_path, step | {"data": data | {"rows": "some.npy"}}))


def test_no_id_is_read_by_the_client(tmp_path, keep, client, monkeypatch):
    read = Dataset._read

    def read_unless_text(self, *part):
        assert not self.dtype.hasobject
        read(self, *part)

    monkeypatch.setattr(Dataset, "_read", read_unless_text)
    distgpu.run(
        write_workflow(
            tmp_path, DEDUP | {"parquet": "dedup"}, FIT | {"data": KEPT, "parquet": "kept"}
        )
    )
    assert table(tmp_path / "kept")["name"] == NAMES[keep].tolist()
    assert set(table(tmp_path / "dedup")["duplicate_of"]) < {*NAMES, None}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (FIT | {"data": TABLE | {"rows": "$dedup.similarity"}}, "data: rows: expected a mask"),
        (
            FIT | {"data": KEPT | {"path": "docs/part-1.parquet"}},
            "data: rows: the mask has 600 values, and is for 200",
        ),
        (
            FIT | {"data": TABLE | {"row": "$dedup.keep"}},
            "data: unknown key 'row'. Did you mean rows",
        ),
        (FIT | {"data": TABLE | {"path": "$graph.distances"}}, "data: column is for files"),
        (FIT | {"data": ["rows.zarr", "$graph.distances"]}, "data: a list takes files"),
        (FIT | {"parquet": "docs"}, "parquet: .* holds part-"),
        (
            FIT | {"parquet": "docs/labels.parquet"},
            "writing .* would change .*, the data of step dedup",
        ),
        (
            FIT | {"data": TABLE | {"path": "**/*.parquet"}, "parquet": "out/labels"},
            "writing .* would change",
        ),
        (FIT | {"parquet": "out/graph/labels"}, ".* overlaps .*, which step graph replaces"),
        (FIT | {"parquet": "out/run.json"}, ".* overlaps the run's own run.json"),
        (IDS_OF | {"parquet": None}, "parquet is missing"),
        (IDS_OF | {"rows": "$graph.distances"}, "rows must be row numbers"),
        (IDS_OF | {"rows": "$index.list_sizes"}, "data is missing"),
        (IDS_OF | {"data": TABLE}, "data must have the same `rows`"),
        (IDS_OF | {"column": "name"}, "column: parquet would have two columns named 'name'"),
        (IDS_OF | {"rows": "$found.ids"}, "rows: .* holds the index's own ids already"),
    ],
)
def test_a_bad_step_is_refused_before_the_first_runs(tmp_path, keep, step, message):
    index = INDEX | {"data": KEPT | {"id_column": "number"}}
    with pytest.raises(ValueError, match=f"step {step['name']}: {message}"):
        distgpu.run(write_workflow(tmp_path, DEDUP, GRAPH, index, SEARCH, step))
    assert not (tmp_path / "out").exists()
