"""The forms of graphs and duplicates, and their saved and pickled copies."""

import pickle
import shutil
from functools import partial

import dask.array as da
import pytest
from distributed import Client
from scipy.sparse import csr_array

import distgpu
from distgpu import find_duplicates, knn_graph
from distgpu.backend.arrays import on_gpu, to_gpu
from distgpu.formats.saved import read_result
from tests.conftest import needs_gpu
from tests.neighbors.helpers import structured
from tests.oracles import assert_same_arrays, store

X = structured(300)
GRAPH = partial(knn_graph, k=4, metric="minkowski", p=float("inf"))
DUPLICATES = partial(find_duplicates, threshold=0.9)


def sparse_graph(rows, **options):
    return GRAPH(csr_array(rows), **options)


def arrays_of(result):
    return [getattr(result, name) for name in result.array_names]


def assert_same(found, expected):
    assert (repr(found), found.parameters) == (repr(expected), expected.parameters)
    assert_same_arrays(arrays_of(found), arrays_of(expected))


def test_reprs():
    assert (
        repr(GRAPH(X)) == "<Graph of 300 rows, k=4, metric=minkowski, method=exact, recall=1.0000>"
    )
    assert repr(DUPLICATES(X)) == (
        "<Duplicates among 300 rows, threshold=0.9, method=exact, recall=1.0000>"
    )


@pytest.mark.parametrize("call", [GRAPH, sparse_graph, DUPLICATES])
def test_out_writes_what_save_writes(backend, tmp_path, call):
    expected, written = call(X), call(X, out=tmp_path / "out")
    expected.save(tmp_path / "saved")
    for result in written, distgpu.load(tmp_path / "out"), distgpu.load(tmp_path / "saved"):
        assert_same(result, expected)
        assert all(isinstance(array, da.Array) for array in arrays_of(result))
    one, other = (read_result(tmp_path / name) for name in ("out", "saved"))
    for part in "kind", "parameters", "values", "names":
        assert getattr(one, part) == getattr(other, part)


@pytest.mark.parametrize("call", [GRAPH, DUPLICATES])
def test_a_loaded_result_may_be_saved_over_itself_and_outlives_its_files_as_a_pickle(
    tmp_path, call
):
    expected, path = call(X), tmp_path / "result"
    expected.save(path)
    loaded = distgpu.load(path)
    loaded.save(path)
    pickled = pickle.dumps(loaded)
    shutil.rmtree(path)
    assert_same(pickle.loads(pickled), expected)


def test_a_graph_is_saved_to_a_url_and_gives_its_matrix_from_there(tmp_path):
    url, options = f"memory://{tmp_path.name}/graph", {"skip_instance_cache": True}
    matrix = GRAPH(X, out=url, storage_options=options).to_csr()
    assert (matrix != GRAPH(X).to_csr()).nnz == 0
    assert distgpu.load(url, storage_options=options).n_iter == 0


@pytest.mark.parametrize("call", [GRAPH, DUPLICATES])
def test_lazy_rows_give_dask_arrays(backend, tmp_path, call):
    for rows in store(tmp_path / "x", X, 70), da.from_array(X, ((0, 150, 150), 5)):
        result = call(rows)
        assert all(isinstance(array, da.Array) for array in arrays_of(result))
        assert_same(result, call(X))


@needs_gpu
@pytest.mark.parametrize("call", [GRAPH, DUPLICATES])
def test_device_rows_give_device_arrays(tmp_path, call):
    result = call(to_gpu(X))
    result.save(tmp_path / "result")
    assert all(map(on_gpu, arrays_of(result)))
    for copy in distgpu.load(tmp_path / "result"), pickle.loads(pickle.dumps(result)), call(X):
        assert_same(copy, result)


@needs_gpu
def test_sparse_device_rows_give_device_arrays():
    from cupyx.scipy.sparse import csr_matrix

    graph = GRAPH(csr_matrix(to_gpu(X)))
    assert all(map(on_gpu, arrays_of(graph)))
    assert (graph.to_csr() != sparse_graph(X).to_csr()).nnz == 0


def test_one_checkpoint_folder_serves_calls_that_differ(backend, tmp_path):
    for metric in "euclidean", "cosine":
        assert_same(knn_graph(X, 4, metric, checkpoint=tmp_path), knn_graph(X, 4, metric))
    for threshold in 0.8, 0.9:
        assert_same(
            find_duplicates(X, threshold, checkpoint=tmp_path), find_duplicates(X, threshold)
        )


def test_a_graph_that_a_cluster_holds_is_the_same_and_outlives_it_once_saved(
    tmp_path, scheduler_address
):
    with Client(scheduler_address):
        graph = knn_graph(store(tmp_path / "x", X), 5)
        pickled = pickle.dumps(graph)
        graph.save(tmp_path / "graph")
    for copy in graph, pickle.loads(pickled):
        assert_same(copy, knn_graph(X, 5))
