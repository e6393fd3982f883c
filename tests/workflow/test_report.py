"""`report.html`."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgpu
from distgpu.runtime.dataset import Dataset
from distgpu.workflow.function_steps import Compute
from distgpu.workflow.matrix_jobs import distances_job, matrix_shapes
from distgpu.workflow.operations import OPERATIONS
from distgpu.workflow.record import RunRecord, StepRecord, plain
from distgpu.workflow.report import embeddings
from distgpu.workflow.report.embeddings import Sample
from distgpu.workflow.report.page import render
from tests.workflow.helpers import FIT, PREDICT, write_array, write_workflow


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, text):
        self.text += text

    def values(self, attribute, **where):
        return [e[attribute] for e in self.elements if where.items() <= e.items()]

    def dots(self):
        """By colour."""
        found = {}
        for path in self.elements:
            for place in re.findall(r"M(\S+) (\S+?)h0", path.get("d", "")):
                found.setdefault(path["class"], []).append(list(map(int, place)))
        return {colour: np.array(places) for colour, places in found.items()}


def page_of(folder):
    return Page((folder / "out/report.html").read_text(encoding="utf-8"))


def rendered(step, **samples):
    return Page(render(RunRecord(None, "out", None, {}, {}, [step]), samples))


def test_the_charts_are_drawn_to_scale(tmp_path, rows):
    index = {"name": "index", "run": "ivf_flat", "data": "rows.zarr", "n_lists": 32}
    recalls = distgpu.run(write_workflow(tmp_path, FIT, index))["index"].recall_
    page = page_of(tmp_path)
    titles = set(page.values("aria-label", tag="svg"))
    assert titles == {"Cluster sizes", "List sizes", "Recall against probes", "Convergence"}
    bars = [
        re.match(r"M\S+ (\S+)V(\S+)H", d).groups() for d in page.values("d", **{"class": "column"})
    ]
    heights = -np.diff(np.array(bars, float)).ravel()
    assert heights / heights[0] * 300 == pytest.approx([300, 200, 100], abs=0.2)
    assert all(f"n_probes {n}: {recall:.4g}" in page.text for n, recall in recalls.items())


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path, rows):
    name = '<img src=x onerror="alert(1)">&amp; {{ 7 * 7 }} é'
    (folder := tmp_path / name).mkdir()
    write_array(folder / "rows.zarr", np.ones_like(rows))
    write_array(folder / "bad.zarr", rows * np.nan)
    file = write_workflow(folder, FIT, PREDICT | {"data": "bad.zarr"}).rename(
        folder / f"{name}.yaml"
    )
    with pytest.warns(Warning), pytest.raises(ValueError) as raised:
        distgpu.run(file)
    page = page_of(folder)
    assert f"{name}: a distgpu run" in page.text
    assert name in str(raised.value) and str(raised.value) in page.text
    assert "Only 1 of 3 clusters have rows" in page.text
    assert not {e["tag"] for e in page.elements} & {"img", "script", "link", "iframe"}
    assert all(link.startswith("#") for link in page.values("href", tag="a"))


def test_an_embedding_is_coloured_by_the_labels_of_the_same_rows(tmp_path, rows, monkeypatch):
    to_two = Compute(distgpu.pairwise_distances, distances_job, ["embedding"], matrix_shapes, True)
    monkeypatch.setitem(OPERATIONS, "embed", to_two)
    write_array(tmp_path / "two.zarr", 20 * np.eye(2, 4))
    write_array(tmp_path / "other.zarr", np.random.default_rng(0).permutation(rows))
    embed = {"name": "map", "run": "embed", "data": "rows.zarr", "Y": "two.zarr"}
    wide = embed | {"name": "wide", "Y": "$clusters.cluster_centers"}
    file = write_workflow(tmp_path, FIT, PREDICT | {"data": "other.zarr"}, embed, wide)
    for _ in "run", "skipped":
        distgpu.run(file)
        page = page_of(tmp_path)
        assert "All 600 rows, coloured by the labels of step clusters." in page.text
        blobs = sorted(page.dots().values(), key=len)
        assert list(map(len, blobs)) == [100, 200, 300]
        (x0, y0), (x1, y1), (x2, y2) = (blob.mean(axis=0) for blob in blobs)
        assert x0 + 500 < min(x1, x2) and y1 - 500 > max(y0, y2)


def test_a_sample_of_a_billion_rows_reads_few_and_spans_them_all():
    class Counting:
        shape, dtype, path, rows_read = (10**9,), np.dtype(np.int64), None, 0

        def read(self, start, stop, out):
            out[:] = np.arange(start, stop)
            Counting.rows_read += stop - start

    sample = embeddings._sampled(Dataset(source := Counting()))
    assert source.rows_read < 3e6
    assert 9000 < len(set(sample)) == len(sample) <= 10_000
    assert np.histogram(sample, 10, (0, 1e9))[0].min() > 800


def test_noise_is_grey_and_a_far_row_does_not_squash_the_rest():
    points = np.random.default_rng(0).normal(size=(500, 2))
    points[:2] = [1e9, 0], [np.nan, 0]
    sample = Sample(500, points, np.arange(500) % 3 - 1, "groups")
    page = rendered(StepRecord("map", "embed", {}, "out"), map=sample)
    assert set(page.dots()) == {"cnone", "c0", "c1"}
    assert np.ptp(page.dots()["c0"], axis=0).min() > 500
    assert "left out: 2 in the sample" in page.text


@given(st.lists(st.floats(width=32) | st.floats(-1e300, 1e300), min_size=1, max_size=5))
def test_any_course_stays_inside_its_chart(values):
    curve = {"stage": "", "measure": "loss", "rounds": [*range(len(values))], "values": values}
    page = rendered(StepRecord("a", "kmeans", {}, "out", convergence=plain([curve])))
    for points in page.values("points", tag="polyline"):
        places = np.array([pair.split(",") for pair in points.split()], float)
        assert ((places >= 0) & (places <= [480, 270])).all()
