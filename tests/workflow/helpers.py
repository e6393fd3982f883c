import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
import zarr

from distgpu.workflow.execute import execute
from distgpu.workflow.reading import read_workflow

SAMPLES = Path(__file__).parents[2] / "workflows"
COMMAND = [sys.executable, "-m", "distgpu"]
FIT = {"name": "clusters", "run": "kmeans", "data": "rows.zarr", "n_clusters": 3}
PREDICT = {"name": "again", "run": "predict", "model": "$clusters", "data": "rows.zarr"}


def write_array(path, values):
    zarr.create_array(path, data=values, chunks=(100, *values.shape[1:]), overwrite=True)


def read_array(path):
    return zarr.open_array(path, mode="r")[:]


def write_workflow(folder, *steps, **settings):
    path = folder / "workflow.yaml"
    path.write_text(yaml.safe_dump({"output": "out", **settings, "steps": list(steps)}))
    return path


def contents(folder):
    """Without the files that every run leaves."""
    return sorted(
        {path.name for path in folder.iterdir()} - {".finished", "report.html", "run.json"}
    )


def read_record(folder):
    return json.loads((folder / "run.json").read_text(), parse_constant=pytest.fail)


def ran(file, overrides=None, rerun=False):
    """Run a workflow, and name the steps that were not skipped."""
    outcomes = execute(read_workflow(file, overrides or {}, None), rerun=rerun)
    return [outcome.record.name for outcome in outcomes if outcome.record.status == "finished"]


def run_command(*arguments, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
