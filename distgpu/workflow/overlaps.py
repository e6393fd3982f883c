"""Refuse a workflow that would write over what it reads, or write one place twice."""

from collections.abc import Callable
from functools import partial

from distgpu.formats.location import Location
from distgpu.formats.parquet_folder import would_disturb
from distgpu.formats.patterns import overlap, would_change
from distgpu.workflow.checkpoints import FOLDER
from distgpu.workflow.checks import (
    within,
)
from distgpu.workflow.steps import RECEIPTS, RECORD, REPORT, Step


def require_no_overlaps(step: Step, steps: list[Step], output: Location) -> None:
    _require_apart(step.target, steps)
    _require_apart(step.checkpoints, steps)
    for key, export in step.exports.items():
        with within(None, key):
            _require_apart(export, steps, would_disturb if key == "parquet" else would_change)
            _require_outside(export, steps, output)


def _require_outside(file: Location, steps: list[Step], output: Location) -> None:
    overlaps = partial(overlap, file)
    for step in steps:
        if overlaps(step.target):
            raise ValueError(
                f"{file} overlaps {step.target}, which step {step.name} replaces whole. "
                "Put it beside that folder."
            )
        others = (other for other in step.exports.values() if other is not file)
        if other := next(filter(overlaps, others), None):
            raise ValueError(f"{file} overlaps {other}, which step {step.name} writes too.")
    for name in RECORD, REPORT, RECEIPTS, FOLDER:
        if overlaps(output / name):
            raise ValueError(f"{file} overlaps the run's own {name}. Choose another path.")


def _require_apart(
    target: Location,
    steps: list[Step],
    changes: Callable[[Location, Location], bool] = would_change,
) -> None:
    for reader in steps:
        for key, place in reader.places():
            if changes(target, place):
                raise ValueError(
                    f"writing {target} would change {place}, the {key} of step {reader.name}. "
                    "Choose another name or output, or refer to an earlier step's result with $."
                )
