"""What each finished step was made from, so that a later run can skip it."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

from distgpu.formats.saved import SavedResult, read_result
from distgpu.formats.small_files import read_start, write_text
from distgpu.formats.stamps import stamp
from distgpu.runtime.software import installed
from distgpu.workflow.inputs import FromStep, Stored
from distgpu.workflow.record import StepRecord, plain
from distgpu.workflow.steps import Step

MAX_BYTES = 16 << 20

versions = cache(installed)
"""As they were at first, since an upgrade during a run does not change the code that is loaded."""


class Finished(NamedTuple):
    saved: SavedResult
    record: StepRecord


def find_unchanged(steps: Iterable[Step]) -> dict[str, Finished]:
    """By name, the steps whose saved results are what running them would give."""
    found: dict[str, Finished] = {}
    for step in steps:
        causes = fingerprint(step, {name: finished.saved for name, finished in found.items()})
        if causes and (finished := _read(step, causes)):
            found[step.name] = finished
    return found


def fingerprint(step: Step, earlier: Mapping[str, SavedResult]) -> str | None:
    """A digest of all that a step's result depends on, or None if that cannot be known."""
    if not isinstance(step.arguments.get("random_state", 0), Integral):
        return None
    marks: list[str | None] = []
    for _, part in step.parts():
        if isinstance(part, Stored):
            marks += part.stamps
        elif isinstance(part, FromStep):
            marks.append(earlier[part.step].id if part.step in earlier else None)
    causes = [versions()["distgpu"], step.kind, plain(step.described), marks]
    return None if None in marks else hashlib.sha256(json.dumps(causes).encode()).hexdigest()


def write_receipt(step: Step, causes: str, finished: Finished) -> None:
    receipt = {"seal": _seal(step, causes, finished.saved), "record": vars(finished.record)}
    try:
        write_text(step.receipt, json.dumps(plain(receipt)))
    except OSError as error:
        warnings.warn(f"Could not note that step {step.name} has finished: {error}", stacklevel=1)


def _read(step: Step, causes: str) -> Finished | None:
    try:
        receipt = json.loads(read_start(step.receipt, MAX_BYTES) or "")
        saved = read_result(step.target)
        seal = _seal(step, causes, saved)
        if receipt["seal"] == seal and None not in seal:
            return Finished(saved, StepRecord(**receipt["record"]))
    except (OSError, ValueError, LookupError, TypeError):
        pass  # Whatever is absent or damaged is made again.
    return None


def _seal(step: Step, causes: str, saved: SavedResult) -> list[Any]:
    return [causes, saved.id, *map(stamp, [step.target, *step.exports.values()])]
