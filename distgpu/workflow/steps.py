"""Check a whole workflow, and turn it into steps that are ready to run."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from distgpu.formats.location import Location
from distgpu.formats.parquet_folder import would_disturb
from distgpu.formats.patterns import overlap, would_change
from distgpu.formats.saved import check_target
from distgpu.runtime.local_cluster import ClusterChoice
from distgpu.workflow.arguments import STEP_KEYS
from distgpu.workflow.checkpoints import FOLDER, checkpoint_folder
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
from distgpu.workflow.inputs import Earlier, Export, Input, Stored, described, stand_ins
from distgpu.workflow.operation import Operation
from distgpu.workflow.operations import OPERATIONS
from distgpu.workflow.overrides import keys_for, leads_through, with_value
from distgpu.workflow.places import read_path, read_place
from distgpu.workflow.scope import Scope
from distgpu.workflow.tables import Table

_KEYS = ("output", "cluster", "steps")
_CLUSTER_KEYS = ("workers", "address", "scheduler_file")
_STEP_NAME = re.compile(r"\w[\w-]{0,49}")


RECORD, REPORT, RECEIPTS = "run.json", "report.html", ".finished"


@dataclass(frozen=True)
class Step:
    name: str
    kind: str
    arguments: Mapping[str, Any]
    target: Location
    checkpoints: Location
    receipt: Location
    table: Table | None = None

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.kind]

    @property
    def rows(self) -> Input:
        """The input that the rows of its per-row arrays, if it has any, first came from."""
        return self.arguments[self.operation.rows_key].origin

    @property
    def exports(self) -> dict[str, Location]:
        own = {key: part.stand_in for key, part in self.parts() if isinstance(part, Export)}
        return own | ({"parquet": self.table.folder} if self.table else {})

    @property
    def described(self) -> dict[str, Any]:
        """Its keys' values, with no credentials."""
        return described(self.arguments) | {key: str(file) for key, file in self.exports.items()}

    def exported_rows(self) -> list[Input]:
        """Those whose ids it writes as Parquet."""
        if self.table:
            return [self.table.rows, *filter(None, self.table.numbered.values())]
        keys = ("rows", "data") if "parquet" in self.exports else ()
        return [self.arguments[key].origin for key in keys if key in self.arguments]

    def parts(self) -> Iterator[tuple[str, Input]]:
        """The files and the earlier results that its arguments name, each with its key."""
        for key, value in self.arguments.items():
            if isinstance(value, Input):
                yield from ((key, part) for part in value.parts())

    def places(self) -> Iterator[tuple[str, Location]]:
        """The paths that it reads, each with its key."""
        for key, part in self.parts():
            if isinstance(part, Stored):
                yield from ((key, place) for place in part.places)


@dataclass(frozen=True)
class Workflow:
    file: str | None
    cluster: ClusterChoice | None
    output: Location
    steps: list[Step]

    def connect(self) -> AbstractContextManager[None]:
        return self.cluster.connect() if self.cluster else nullcontext()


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
            _require_apart(step.target, steps)
            _require_apart(step.checkpoints, steps)
            for key, export in step.exports.items():
                with within(None, key):
                    changes = would_disturb if key == "parquet" else would_change
                    _require_apart(export, steps, changes)
                    _require_outside(export, steps, output)
            check_target(step.target.url, storage_options=step.target.options)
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
    """It joins the scope's earlier steps."""
    operation = OPERATIONS[kind]
    arguments, table, rows = operation.check(step, scope), None, {}
    numbered = operation.numbered(arguments)
    if operation.per_row:
        origin = arguments[operation.rows_key].origin
        rows = dict.fromkeys(operation.per_row, origin)
        if folder := arguments.pop("parquet"):
            (table := Table(folder.stand_in, origin, operation.per_row, numbered)).check()
    target = Location.of((output / name).url, output.options)  # follows a symbolic link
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
