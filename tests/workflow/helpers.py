import os
import subprocess
import sys

import yaml
import zarr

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
    return sorted(path.name for path in folder.iterdir())


def run_command(*arguments, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
