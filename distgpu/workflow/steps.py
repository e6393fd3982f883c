"""Check a whole workflow, and turn it into steps that are ready to run."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distgpu.formats.location import Location
from distgpu.formats.saved import check_target
from distgpu.runtime.local_cluster import ClusterChoice
from distgpu.workflow.checkpoints import checkpoint_folder
from distgpu.workflow.checks import (
    describe,
    quote,
    require_keys,
    require_known,
    require_mapping,
    require_text,
    within,
)
from distgpu.workflow.document import read_document
from distgpu.workflow.inputs import Export, Promise, Scope, Stored, stand_ins
from distgpu.workflow.operations import OPERATIONS, Operation
from distgpu.workflow.overrides import with_override
from distgpu.workflow.places import contains, read_path, read_place

_KEYS = ("output", "cluster", "steps")
_CLUSTER_KEYS = ("workers", "address", "scheduler_file")
_STEP_NAME = re.compile(r"\w[\w-]{0,49}")


@dataclass(frozen=True)
class Step:
    name: str
    operation: Operation
    arguments: Mapping[str, Any]
    target: Location
    checkpoints: Location


@dataclass(frozen=True)
class Workflow:
    cluster: ClusterChoice | None
    steps: list[Step]

    def connect(self) -> AbstractContextManager[None]:
        return self.cluster.connect() if self.cluster else nullcontext()


def read_workflow(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any],
    scheduler: str | None,
) -> Workflow:
    """Reads the inputs' metadata, but no rows. It writes nothing and starts no cluster."""
    if isinstance(source, Mapping):
        document, folder = _require_outline(source, "workflow"), Path.cwd()
    else:
        file = Path(source).expanduser()
        document, folder = _require_outline(read_document(file), str(file)), file.absolute().parent
    for key, value in overrides.items():
        with within(f"setting {quote(key)}"):
            document = with_override(document, key, value)

    with within("cluster"):
        chosen = document.get("cluster") if scheduler is None else {"address": scheduler}
        cluster = None if chosen is None else _read_cluster(chosen, folder)
    with within("output"):
        output, _ = read_place(document.get("output"), folder)
    steps = list(_read_steps(document["steps"], folder, output))
    for step in steps:
        with within(f"step {step.name}"):
            _require_apart(step.target, steps)
            _require_apart(step.checkpoints, steps)
            for export in (v for v in step.arguments.values() if isinstance(v, Export)):
                _require_apart(export.stand_in, steps)
                _require_outside(export.stand_in, steps)
            check_target(step.target.url, storage_options=step.target.options)
    return Workflow(cluster, steps)


def _require_outline(document: object, source: str) -> Mapping[str, Any]:
    with within(source):
        outline = require_keys(document, _KEYS, required=["steps"])
        steps = outline["steps"]
        if not isinstance(steps, list | tuple):
            raise ValueError(
                f"steps must be a list, each starting with '- ', not {describe(steps)}."
            )
        if not steps:
            raise ValueError("steps is empty. Add at least one.")
        for number, step in enumerate(steps, 1):
            with within(f"step {number}"):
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


def _read_steps(steps: list[Mapping[str, Any]], folder: Path, output: Location) -> Iterator[Step]:
    earlier: dict[str, Promise] = {}
    for number, step in enumerate(steps, 1):
        with within(f"step {number}"):
            name = _read_name(step, earlier)
        with within(f"step {name}"):
            kind = require_text(step.get("run"), f"run to be one of {', '.join(OPERATIONS)}")
            require_known("run", kind, OPERATIONS)
            operation = OPERATIONS[kind]
            arguments = operation.check(step, Scope(folder, earlier))
            target = Location.of((output / name).url, output.options)  # follows a symbolic link
            earlier[name] = operation.promise(stand_ins(arguments), target)
        yield Step(name, operation, arguments, target, checkpoint_folder(output, name))


def _read_name(step: Mapping[str, Any], earlier: Mapping[str, Promise]) -> str:
    name = require_text(step.get("name"), "a name")
    if not _STEP_NAME.fullmatch(name):
        raise ValueError(
            f"the name {quote(name)} becomes a folder's, so use up to 50 letters, digits, _ and -."
        )
    # Some file systems ignore case.
    if name.casefold() in map(str.casefold, earlier):
        raise ValueError(f"an earlier step is also named {name}. Give each its own name.")
    return name


def _require_outside(file: Location, steps: list[Step]) -> None:
    for step in steps:
        if contains(step.target, file) or contains(file, step.target):
            raise ValueError(
                f"{file} overlaps {step.target}, which step {step.name} replaces whole. "
                "Put it beside that folder."
            )


def _require_apart(target: Location, steps: list[Step]) -> None:
    for reader in steps:
        for key, value in reader.arguments.items():
            if isinstance(value, Stored) and (
                contains(target, value.location) or contains(value.location, target)
            ):
                raise ValueError(
                    f"writing {target} would change {value.location}, the {key} of step "
                    f"{reader.name}. Choose another name or output, or refer to an earlier step's "
                    "result with $."
                )
