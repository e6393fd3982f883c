"""A checked workflow and its steps, ready to run."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from distgpu.formats.location import Location
from distgpu.runtime.local_cluster import ClusterChoice
from distgpu.workflow.inputs import Export, Input, Stored, described
from distgpu.workflow.operation import Operation
from distgpu.workflow.operations import OPERATIONS
from distgpu.workflow.tables import Table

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
