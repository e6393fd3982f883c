"""A faulty workflow is refused before a cluster starts or a step runs."""

import copy

import pytest

import distgpu
from distgpu.runtime.local_cluster import ClusterChoice
from distgpu.workflow.reading import read_workflow
from tests.workflow.helpers import FIT, PREDICT, contents, write_array, write_workflow

SECOND = FIT | {"name": "second"}


@pytest.fixture
def refusal(tmp_path, rows, monkeypatch):
    monkeypatch.setattr(ClusterChoice, "connect", lambda self: pytest.fail("a cluster started"))

    def refusal(*steps, error=ValueError, overrides=None, **settings):
        file = write_workflow(tmp_path, *steps, **{"cluster": {}} | settings)
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(error) as raised:
            distgpu.run(file, overrides=overrides)
        assert sorted(tmp_path.rglob("*")) == before
        return str(raised.value)

    return refusal


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            SECOND | {"n_cluster": 2},
            "step second: unknown key 'n_cluster'. Did you mean n_clusters",
        ),
        (SECOND | {"y": "rows.zarr"}, "unknown key 'y'. Choose from: name, run, data,"),
        (SECOND | {"id_column": "id"}, "id_column goes with an input"),
        (SECOND | {"checkpoint": "here"}, "checkpoint is not a key of a step"),
        (SECOND | {"data": "$clusters.cluster_centers", "n_clusters": 4}, "more than the rows"),
        (SECOND | {"run": "k-means"}, "Did you mean kmeans?"),
        (SECOND | {"run": None}, "run to be one of kmeans, predict"),
        (SECOND | {"n_clusters": 0}, "n_clusters must be a whole number"),
        (SECOND | {"metric": "l1"}, "metric must be one of"),
        (SECOND | {"data": None}, "data is missing"),
        (SECOND | {"data": ""}, "data: expected a path, not empty text"),
        (SECOND | {"data": [["rows.zarr"]]}, "data: expected a path, not a list"),
        (SECOND | {"data": {"path": "rows.zarr", "missing": 1}}, "Did you mean missing_chunks?"),
        (SECOND | {"data": {"path": "rows.zarr", "missing_chunks": 1}}, "missing_chunks must be"),
        (SECOND | {"data": "$clusters"}, "$clusters.cluster_centers"),
        (SECOND | {"data": "$clusters.cluster_centres"}, "Did you mean cluster_centers?"),
        (SECOND | {"data": "$clusters.labels"}, "has 1 dimension(s), not 2"),
        (SECOND | {"data": "$second.cluster_centers"}, "unknown earlier step 'second'"),
        (SECOND | {"data": "$HOME/rows.zarr"}, "Environment variables are not expanded"),
        (SECOND | {"sample_weight": "rows.zarr"}, "rows.zarr must have 1 dimension"),
        (SECOND | {"name": "../second"}, "step 2: the name '../second' becomes a folder's"),
        (SECOND | {"name": 2026}, "put it in quotes"),
        (SECOND | {"name": "Clusters"}, "also named Clusters"),
        (PREDICT | {"model": "$cluster"}, "Did you mean clusters?"),
        (PREDICT | {"model": "$clusters.labels"}, "is not a model"),
        (PREDICT | {"model": "rows.zarr"}, "is not a saved distgpu result"),
        (PREDICT | {"n_clusters": 3}, "unknown key 'n_clusters'"),
        ({"name": "a", "run": "predict", "modle": "$clusters"}, "Did you mean model?"),
        ("kmeans", "step 2: expected keys with values"),
    ],
)
def test_a_fault_in_the_last_step(refusal, step, message):
    assert message in refusal(FIT, step)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"outptu": "x"}, "Did you mean output?"),
        ({"output": None}, "output: expected a path, not nothing"),
        ({"output": "workflow.yaml"}, "is not a writable folder"),
        ({"cluster": {"workers": 0}}, "workers must be a whole number"),
        ({"cluster": {"worker": 1}}, "Did you mean workers?"),
        ({"cluster": {"workers": 1, "address": "x"}}, "give only one of"),
        ({"cluster": {"scheduler_file": "workflow.yaml"}}, "has no address"),
        ({"overrides": {"cluters.tol": 0}}, "Did you mean clusters?"),
        ({"overrides": {"clusters": 0}}, "name one of the step's keys"),
        ({"overrides": {"clusters.toll": 0}}, "Did you mean tol?"),
    ],
)
def test_a_fault_in_the_settings(refusal, settings, message):
    assert message in refusal(FIT, **settings)


TYPED = """\
output: out
cluster:
  workers: 1
steps:
  - &first
    name: clusters
    run: kmeans
    data:
      path: rows.zarr
    n_clusters: 3
    tol: 1e-4

  - <<: *first
    name: second
    data: $clusters.cluster_centers
"""


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("output", "ouptut", 1, "unknown key 'ouptut'. Did you mean output?"),
        ("workers: 1", "workers: one", 3, "cluster: workers must be"),
        ("name: clusters", "nmae: clusters", 6, "step 1: unknown key 'nmae'. Did you mean name?"),
        ("run:", "Run:", 7, "step 1: unknown key 'Run'. Did you mean run?"),
        ("kmeans", "kmean", 7, "step clusters: unknown run 'kmean'. Did you mean kmeans?"),
        ("rows.zarr", "gone.zarr", 8, "step clusters: data: "),
        ("path:", "paht:", 9, "step clusters: data: unknown key 'paht'. Did you mean path?"),
        ("n_clusters: 3", "n_clusters: 601", 10, "step clusters: n_clusters=601 is more"),
        ("1e-4", "1,5", 11, "step clusters: tol must be"),
        ("second", "clusters", 14, "step 2: an earlier step is also named"),
        ("$clusters", "$cluster", 15, "step second: data: unknown earlier step"),
        ("$clusters.cluster_centers", "", 15, "step second: data is missing"),
    ],
)
def test_a_fault_is_given_its_line(tmp_path, rows, old, new, line, message):
    (file := tmp_path / "typed.yaml").write_text(TYPED.replace(old, new))
    with pytest.raises((ValueError, FileNotFoundError)) as raised:
        read_workflow(file, {"clusters.max_iter": 5} if line > 6 else {}, None)
    assert str(raised.value).startswith(f"{file}, line {line}: {message}")


@pytest.mark.parametrize("key", ["tol", "toll", "data", "data.path"])
def test_a_fault_in_an_override_is_not_laid_on_the_file(refusal, key):
    message = refusal(FIT | {"tol": 0}, overrides={f"clusters.{key}": -1})
    assert message.startswith(f"setting 'clusters.{key}': step clusters: ")


def test_no_steps(refusal):
    assert "steps is empty" in refusal()


def test_missing_files(refusal):
    missing = {"error": FileNotFoundError}
    assert "new.zarr does not exist" in refusal(FIT, PREDICT | {"data": "new.zarr"}, **missing)
    assert "one of k-means++, random" in refusal(FIT | {"init": "kmeans++"}, **missing)
    assert "Start the scheduler" in refusal(FIT, cluster={"scheduler_file": "s.json"}, **missing)


def test_rows_of_another_width_than_the_models(refusal, tmp_path, rows):
    write_array(tmp_path / "narrow.zarr", rows[:, :2])
    message = refusal(FIT, PREDICT | {"data": "narrow.zarr"})
    assert "data has 2 columns, but the model takes 4" in message


def test_a_folder_that_we_did_not_write_is_kept(refusal, tmp_path):
    (tmp_path / "out/again").mkdir(parents=True)
    (tmp_path / "out/again/notes.txt").write_text("mine")
    assert "holds notes.txt" in refusal(FIT, PREDICT)


def test_an_output_may_not_replace_an_input(refusal, tmp_path):
    distgpu.run(write_workflow(tmp_path, FIT))
    (tmp_path / "link").symlink_to(tmp_path / "out")
    resumed = FIT | {"init": "link/clusters/cluster_centers"}
    assert "the init of step clusters" in refusal(resumed)
    assert "the model of step again" in refusal(FIT, PREDICT | {"model": "out/clusters"})
    assert "the data of step clusters" in refusal(FIT, output="rows.zarr")
    assert contents(tmp_path / "out") == ["clusters"]
    kept = "out/.checkpoints/clusters/kept"
    distgpu.load(tmp_path / "out/clusters").save(tmp_path / kept)
    assert "the model of step again" in refusal(FIT, PREDICT | {"model": kept})


@pytest.mark.parametrize(
    "change",
    [
        {"data": "memory://me:hunter2@bucket/rows.zarr?token=hunter2"},
        {"data": {"path": "memory://bucket/rows.zarr", "storage_options": {"key": "hunter2"}}},
        {"data": {"path": "rows.zarr", "storage_options": "hunter2"}},
        {"data": {"path": "rows.zarr", "secret:hunter2": None}},
        {"data": ["memory://me:hunter2@bucket/rows.zarr"]},
    ],
)
def test_credentials_are_not_printed(refusal, change):
    assert "hunter2" not in refusal(FIT | change, error=(ValueError, FileNotFoundError))


def test_an_address_with_a_password_is_not_printed(refusal):
    assert "hunter2" not in refusal(FIT, cluster={"address": "tcp://me:hunter2@127.0.0.1:1"})


def test_an_override_changes_one_step_and_not_the_callers_dict(tmp_path, rows):
    data = {"path": tmp_path / "rows.zarr"}
    document = {"steps": [FIT | {"data": data}, SECOND | {"data": data}]}
    original = copy.deepcopy(document)
    write_array(tmp_path / "few.zarr", rows[:100])
    overrides = {
        "second.data.path": tmp_path / "few.zarr",
        "cluster.workers": 2,
        "output": tmp_path,
    }
    workflow = read_workflow(document, overrides, scheduler=None)
    assert [len(step.arguments["data"].stand_in) for step in workflow.steps] == [600, 100]
    assert workflow.cluster == ClusterChoice(workers=2)
    assert document == original
