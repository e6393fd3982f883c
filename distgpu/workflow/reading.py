"""Check a whole workflow, and turn it into steps that are ready to run."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distgpu.formats.location import Location
from distgpu.formats.saved import check_target
from distgpu.runtime.local_cluster import ClusterChoice
from distgpu.workflow.arguments import STEP_KEYS
from distgpu.workflow.checkpoints import checkpoint_folder
from distgpu.workflow.checks import (
    describe,
    keys_of,
    quote,
    require_keys,
    require_known,
    require_mapping,
    require_spelt,
    require_text,
    within,
)
from distgpu.workflow.document import Document, read_document
from distgpu.workflow.inputs import Earlier, stand_ins
from distgpu.workflow.operations import OPERATIONS
from distgpu.workflow.overlaps import require_no_overlaps
from distgpu.workflow.overrides import keys_for, leads_through, with_value
from distgpu.workflow.places import read_path, read_place
from distgpu.workflow.scope import Scope
from distgpu.workflow.steps import RECEIPTS, Step, Workflow
from distgpu.workflow.tables import Table

_KEYS = ("output", "cluster", "steps")
_CLUSTER_KEYS = ("workers", "address", "scheduler_file")
_STEP_NAME = re.compile(r"\w[\w-]{0,49}")


def read_workflow(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any],
    scheduler: str | None,
) -> Workflow:
    """Reads the inputs' metadata, but no rows. It writes nothing and starts no cluster."""
    file = None if isinstance(source, Mapping) else Path(source).expanduser()
    document, changes = read_document(file) if file else Document(source), dict[str, list[Any]]()
    with _naming_the_line(file, document, changes):
        values = _require_outline(document.values)
    for key, value in overrides.items():
        with within(setting := f"setting {quote(key)}"):
            changes[setting] = keys_for(values, key)
        values = with_value(values, changes[setting], value)
    if scheduler is not None:
        changes["scheduler"] = ["cluster"]
        values = {**values, "cluster": {"address": scheduler}}
    with _naming_the_line(file, document, changes):
        return _read_workflow(values, file and file.absolute())


@contextmanager
def _naming_the_line(
    file: Path | None, document: Document, changes: Mapping[str, list[Any]]
) -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        keys = keys_of(error)
        line = document.line_of(keys)
        place = f"{file}, line {line}" if line else str(file or "")
        settings = (name for name in reversed([*changes]) if leads_through(keys, changes[name]))
        with within(next(settings, place)):
            raise


def _read_workflow(values: Mapping[str, Any], file: Path | None) -> Workflow:
    folder = file.parent if file else Path.cwd()
    with within("cluster", "cluster"):
        chosen = values.get("cluster")
        cluster = None if chosen is None else _read_cluster(chosen, folder)
    with within("output", "output"):
        output = read_place(values.get("output"), folder)
    steps = list(_read_steps(values["steps"], Scope(folder), output))
    for number, step in enumerate(steps):
        with within(f"step {step.name}", "steps", number):
            require_no_overlaps(step, steps, output)
            check_target(step.target)
    return Workflow(str(file) if file else None, cluster, output, steps)


def _require_outline(document: object) -> Mapping[str, Any]:
    outline = require_keys(document, _KEYS, required=["steps"])
    steps = outline["steps"]
    if not isinstance(steps, list | tuple):
        raise ValueError(f"steps must be a list, each starting with '- ', not {describe(steps)}.")
    if not steps:
        raise ValueError("steps is empty. Add at least one.")
    for number, step in enumerate(steps):
        with within(f"step {number + 1}", "steps", number):
            require_mapping(step)
    return outline


def _read_cluster(value: object, folder: Path) -> ClusterChoice:
    given = require_keys(value, _CLUSTER_KEYS)
    if len(given) > 1:
        raise ValueError(f"give only one of {', '.join(given)}.")
    if "scheduler_file" in given:
        return ClusterChoice.from_scheduler_file(Path(read_path(given["scheduler_file"], folder)))
    if "address" in given:
        return ClusterChoice(address=require_text(given["address"], "tcp://HOST:PORT"))
    return ClusterChoice(workers=given.get("workers"))


def _read_steps(steps: list[Mapping[str, Any]], scope: Scope, output: Location) -> Iterator[Step]:
    for number, step in enumerate(steps):
        with within(f"step {number + 1}", "steps", number):
            for key in STEP_KEYS:
                require_spelt(step, key)
            with within(None, "name"):
                name = _read_name(step, scope.earlier)
        with within(f"step {name}", "steps", number):
            with within(None, "run"):
                kind = require_text(step.get("run"), f"run to be one of {', '.join(OPERATIONS)}")
                require_known("run", kind, OPERATIONS)
            checked = _read_step(name, kind, step, scope, output)
        yield checked


def _read_step(
    name: str, kind: str, step: Mapping[str, Any], scope: Scope, output: Location
) -> Step:
    """Check a step, and add it to the scope's earlier steps."""
    operation = OPERATIONS[kind]
    arguments, table, rows = operation.check(step, scope), None, {}
    numbered = operation.numbered(arguments)
    if operation.per_row:
        origin = arguments[operation.rows_key].origin
        rows = dict.fromkeys(operation.per_row, origin)
        if folder := arguments.pop("parquet"):
            (table := Table(folder.stand_in, origin, operation.per_row, numbered)).check()
    target = Location.of(output / name)  # follows a symbolic link
    promise = operation.promise(stand_ins(arguments), target)
    scope.earlier[name] = Earlier(kind, promise, arguments, rows, numbered)
    receipt = output / RECEIPTS / f"{name}.json"
    return Step(name, kind, arguments, target, checkpoint_folder(output, name), receipt, table)


def _read_name(step: Mapping[str, Any], earlier: Iterable[str]) -> str:
    name = require_text(step.get("name"), "a name")
    if not _STEP_NAME.fullmatch(name):
        raise ValueError(
            f"the name {quote(name)} becomes a folder's, so use up to 50 letters, digits, _ and -."
        )
    # Some file systems ignore case.
    if name.casefold() in map(str.casefold, earlier):
        raise ValueError(f"an earlier step is also named {name}. Give each its own name.")
    return name
