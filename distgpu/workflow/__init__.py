"""Workflows: a YAML file of steps, checked whole and then run."""

import os
from collections.abc import Mapping
from typing import Any


def run(
    workflow: str | os.PathLike[str] | Mapping[str, Any],
    *,
    overrides: Mapping[str, Any] | None = None,
    scheduler: str | None = None,
    rerun: bool = False,
) -> dict[str, Any]:
    """Run a workflow's steps, and save each one's result in `<output>/<name>`.

    Parameters
    ----------
    workflow : path of a YAML file, or the same content as a dict
        Relative paths start at the file's folder, or for a dict at the working folder.
    overrides : dict
        Values to change, such as ``{"clusters.n_clusters": 512}``.
    scheduler : str
        The address of a Dask scheduler, to use instead of the workflow's `cluster`.
    rerun : bool
        Also run the steps that have finished before, with the same inputs and parameters.

    Returns
    -------
    dict
        By step name, what its Python call returns: a fitted model, labels, a matrix, distances and
        indices, a `Graph`, `Duplicates` or an index. Per-row arrays are Dask arrays over the saved
        files, so they outlive the cluster.
    """
    # Imported here, so that the command line can catch an interrupt during the slow imports.
    from distgpu.workflow.execute import execute
    from distgpu.workflow.reading import read_workflow

    outcomes = execute(read_workflow(workflow, overrides or {}, scheduler), rerun=rerun)
    return {outcome.record.name: outcome.result for outcome in outcomes}
