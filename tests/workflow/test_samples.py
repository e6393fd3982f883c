"""The files in workflows/, end to end."""

import shutil

import numpy as np
import pandas as pd
import pytest
import zarr
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import distgpu
from tests.workflow.helpers import SAMPLES, read_array, read_record, run_command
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


DIGITS = load_digits().data.astype(np.uint8)
TRAIN, TEST = DIGITS[200:], DIGITS[:200]


def check_ground_truth(output):
    expected = np.argsort(cdist(TEST, TRAIN), axis=1, kind="stable")[:, :100]
    assert (read_array(output / "neighbours/indices") == expected).all()


def check_knn_graph(output):
    distances = cdist(TRAIN, TRAIN) + np.diag(np.full(len(TRAIN), np.inf))
    expected = np.argsort(distances, axis=1, kind="stable")[:, :15]
    assert (read_array(output / "graph/indices") == expected).all()


def check_deduplicate(output):
    repeats = np.tril(1 - cdist(TRAIN, TRAIN, "cosine") >= 0.99, -1).any(axis=1)
    assert repeats.any()
    assert (read_array(output / "dedup/keep") == ~repeats).all()


def check_ivf_pq(output):
    import faiss

    distances = cdist(TEST, TRAIN)
    served = faiss.read_index(str(output / "index.faiss")).search(TEST, 10)[1]
    for ids in served, read_array(output / "neighbours/ids"):
        assert (np.take_along_axis(distances, ids, 1) <= np.sort(distances)[:, 9:10]).mean() > 0.97


def check_curate(output):
    check_deduplicate(output)
    found, kept, topics = (
        pd.read_parquet(output / f"{name}.parquet") for name in ("duplicates", "kept", "topics")
    )
    assert kept["name"].tolist() == found["name"][found["keep"]].tolist()
    joined = kept.merge(topics, left_on="labels", right_on="row", suffixes=("", "_topic"))
    rows = joined["name"].str.removeprefix("image-").astype(int)
    centres = read_array(output / "clusters/cluster_centers")
    assert count_near_ties(TRAIN[rows], centres, joined["labels"]) == 0
    assert adjusted_rand_score(load_digits().target[200:][rows], joined["labels_topic"]) > 0.55


def check_spectral(output):
    labels = read_array(output / "clusters/labels")
    assert adjusted_rand_score(load_digits().target[:200], labels) > 0.55
    assert "coloured by the labels of step clusters" in (output / "report.html").read_text()


def check_topics(output):
    labels = pd.read_parquet(output / "topics.parquet")["labels"]
    assert adjusted_rand_score(load_digits().target[:200], labels) > 0.7
    assert "coloured by the labels of step topics" in (output / "report.html").read_text()


@pytest.mark.parametrize("sample", sorted(path.stem for path in SAMPLES.glob("*.yaml")))
def test_every_sample_runs_with_digits_for_its_images(tmp_path, sample):
    """Its results are held to the function above that is named for it, if there is one."""
    for name, rows in {
        "fashion_mnist_train": TRAIN,
        "fashion_mnist_test": TEST,
        "digits": DIGITS,
    }.items():
        zarr.create_array(tmp_path / f"data/{name}.zarr", data=rows)
    prepare_data.write_parquet(tmp_path / "data/fashion_mnist_train", TRAIN)
    distgpu.run(shutil.copy(SAMPLES / f"{sample}.yaml", tmp_path), overrides={"cluster": None})
    output = tmp_path / "runs" / sample
    assert {step["status"] for step in read_record(output)["steps"]} == {"finished"}
    if check := globals().get(f"check_{sample}"):
        check(output)
