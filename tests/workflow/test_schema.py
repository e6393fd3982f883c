"""The JSON Schema takes what a run takes, and marks the usual mistakes."""

import json

import numpy as np
import pytest
from jsonschema import Draft7Validator
from typer.testing import CliRunner

from distgpu.cli import app
from distgpu.workflow.document import read_document
from distgpu.workflow.operations import OPERATIONS
from distgpu.workflow.reading import read_workflow
from tests.workflow.helpers import FIT, PREDICT, SAMPLES, write_array, write_workflow

SEARCH = {"name": "found", "run": "search", "model": "index", "k": 3}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_the_samples_are_valid(validator, sample):
    validator.validate(read_document(sample).values)


@pytest.mark.parametrize(
    "step",
    [
        FIT | {"name": "résumé-2", "tol": 0, "n_init": "auto", "random_state": None},
        FIT | {"init": {"path": "s3://a/b", "storage_options": {"anon": True}}},
        FIT | {"sample_weight": None, "data": {"path": "a", "missing_chunks": "fill"}},
        FIT | {"data": ["a.npy", "b.npy"], "parquet": {"path": "s3://a/b"}},
        FIT
        | {"data": {"path": ["a"], "column": ["x", "y"], "dtype": "float32", "rows": "$a.keep"}},
        SEARCH | {"data": "$a.b"},
        SEARCH | {"run": "evaluate", "n_probes": [1, 2]},
    ],
)
def test_rarer_forms_are_valid(validator, step):
    validator.validate({"output": "out", "cluster": None, "steps": [step]})


@pytest.mark.parametrize(
    "change",
    [
        {"outptu": "a"},
        {"cluster": {"workers": 0}},
        {"cluster": {"workers": 1, "address": "tcp://a:1"}},
        {"steps": []},
        *(
            {"steps": [step]}
            for step in [
                FIT | {"run": "k-means"},
                FIT | {"name": "a/b"},
                FIT | {"n_cluster": 3},
                FIT | {"n_clusters": 2.5},
                FIT | {"tol": "small"},
                FIT | {"metric": "cosin"},
                FIT | {"balanced": "maybe"},
                FIT | {"checkpoint": "here"},
                FIT | {"data": None},
                FIT | {"data": {"column": "vector"}},
                FIT | {"data": {"path": "a", "missing_chunks": "skip"}},
                PREDICT | {"n_clusters": 3},
                SEARCH,
                {"name": "named", "run": "ids_of", "rows": "$graph.indices"},
                SEARCH | {"data": "a", "queries": "a"},
                {"name": "graph", "run": "knn_graph", "data": "a"},
            ]
        ),
    ],
)
def test_mistakes_are_marked(validator, change):
    assert not validator.is_valid({"output": "out", "steps": [FIT]} | change)


def test_each_default_is_valid_and_each_choice_is_one_that_a_run_takes(validator, tmp_path):
    write_array(tmp_path / "rows.zarr", np.eye(300))
    write_array(tmp_path / "y.zarr", np.arange(300) % 2)
    for kind in OPERATIONS:
        keys = validator.schema["definitions"][kind]["properties"]
        needed = {key: value for key, value in {"k": 1, "y": "y.zarr"}.items() if key in keys}
        for key, schema in keys.items():
            if "default" in schema:
                validator.evolve(
                    schema=schema | {"definitions": validator.schema["definitions"]}
                ).validate(schema["default"])
            for choice in schema.get("enum", []):
                step = {"name": "a", "run": kind, "data": "rows.zarr", key: choice}
                read_workflow(write_workflow(tmp_path, step | needed), {}, None)
    assert (
        "seedings"
        in validator.schema["definitions"]["kmeans"]["properties"]["n_init"]["description"]
    )
