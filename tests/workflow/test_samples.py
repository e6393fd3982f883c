"""The files in workflows/, end to end."""

import shutil

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import distgpu
from tests.workflow.helpers import SAMPLES, read_array, run_command, write_array
from workflows import prepare_data


def count_near_ties(rows, centres, labels):
    """How many labels differ from a float64 assignment. Each must be all but as near."""
    distances = cdist(rows, centres)
    chosen = distances[np.arange(len(rows)), labels]
    np.testing.assert_allclose(chosen, distances.min(axis=1), rtol=1e-6)
    return int((labels != distances.argmin(axis=1)).sum())


def test_quickstart_finds_the_digits_and_its_results_outlive_its_cluster(tmp_path):
    prepare_data.write_digits(tmp_path / "data")
    model = distgpu.run(shutil.copy(SAMPLES / "quickstart.yaml", tmp_path))["clusters"]
    digits, labels = load_digits(), model.labels_.compute()
    assert count_near_ties(digits.data, model.cluster_centers_, labels) == 0
    assert adjusted_rand_score(digits.target, labels) > 0.55


@pytest.mark.skipif(
    not prepare_data.FASHION_MNIST.is_dir(),
    reason="needs Debian's dataset-fashion-mnist, or its folder in FASHION_MNIST",
)
def test_fashion_mnist_labels_are_the_float64_ones(tmp_path):
    prepare_data.write_fashion_mnist(tmp_path / "data")
    finished = run_command("run", shutil.copy(SAMPLES / "fashion_mnist.yaml", tmp_path))
    assert finished.returncode == 0, finished.stderr
    assert "worker" in finished.stdout

    output = tmp_path / "runs/fashion_mnist"
    model = distgpu.load(output / "clusters")
    assert model.cluster_centers_.shape == (100, 784)
    assert model.inertia_ / 60_000 <= 1.320e6
    for split, step, n_rows in [("train", "clusters", 60_000), ("test", "test_images", 10_000)]:
        rows, _ = prepare_data.load_fashion_mnist(split)
        labels = read_array(output / step / "labels")
        assert len(labels) == n_rows
        differing = count_near_ties(rows, model.cluster_centers_, labels)
        print(f"{split}: {differing} of {n_rows:,} labels differ from float64, within 1e-6")
    print(finished.stdout)


def test_the_ground_truth_sample_finds_the_float64_neighbours(tmp_path):
    digits = load_digits().data.astype(np.uint8)
    for split, rows in ("train", digits[200:]), ("test", digits[:200]):
        write_array(tmp_path / f"data/fashion_mnist_{split}.zarr", rows)
    distgpu.run(shutil.copy(SAMPLES / "ground_truth.yaml", tmp_path))
    expected = np.argsort(cdist(digits[:200], digits[200:]), axis=1, kind="stable")[:, :100]
    assert (read_array(tmp_path / "runs/ground_truth/neighbours/indices") == expected).all()


def test_the_graph_and_deduplication_samples_agree_with_float64(tmp_path):
    digits = load_digits().data.astype(np.uint8)
    write_array(tmp_path / "data/fashion_mnist_train.zarr", digits)
    for sample in "knn_graph", "deduplicate":
        distgpu.run(shutil.copy(SAMPLES / f"{sample}.yaml", tmp_path), overrides={"cluster": None})
    distances = cdist(digits, digits) + np.diag(np.full(len(digits), np.inf))
    expected = np.argsort(distances, axis=1, kind="stable")[:, :15]
    assert (read_array(tmp_path / "runs/knn_graph/graph/indices") == expected).all()
    repeats = np.tril(1 - cdist(digits, digits, "cosine") >= 0.99, -1).any(axis=1)
    assert repeats.any()
    assert (read_array(tmp_path / "runs/deduplicate/dedup/keep") == ~repeats).all()


def test_the_index_sample_writes_what_faiss_serves(tmp_path):
    faiss, digits = pytest.importorskip("faiss"), load_digits().data.astype(np.uint8)
    for split, rows in ("train", digits[200:]), ("test", digits[:200]):
        write_array(tmp_path / f"data/fashion_mnist_{split}.zarr", rows)
    distgpu.run(shutil.copy(SAMPLES / "ivf_pq.yaml", tmp_path), overrides={"cluster": None})
    distances = cdist(digits[:200], digits[200:])
    served = faiss.read_index(str(tmp_path / "runs/ivf_pq/index.faiss")).search(digits[:200], 10)[1]
    for ids in served, read_array(tmp_path / "runs/ivf_pq/neighbours/ids"):
        assert (np.take_along_axis(distances, ids, 1) <= np.sort(distances)[:, 9:10]).mean() > 0.97
