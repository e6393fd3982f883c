"""A step's per-row results as Parquet, beside the ids of their rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distgpu.formats.joined import Cast
from distgpu.formats.location import Location
from distgpu.formats.saved import SavedResult
from distgpu.runtime.computing import mapped
from distgpu.runtime.dataset import Dataset
from distgpu.workflow.checks import within
from distgpu.workflow.inputs import FromStep, Input, Results

_COLUMNS = {"indices": "neighbors", "ids": "neighbors"}
"""The other arrays keep their names."""


class Table(NamedTuple):
    folder: Location
    rows: Input
    arrays: Sequence[str]
    numbered: Mapping[str, Input | None]
    """For each array of row numbers, the rows whose ids take their place."""

    def check(self) -> None:
        require_new_columns(self.rows.stand_in, map(_column_name, self.arrays))

    def write(self, saved: SavedResult, results: Results) -> None:
        columns = {_column_name(name): self._column(saved, name, results) for name in self.arrays}
        folder = self.folder
        self.rows.open(results).to_parquet(folder.url, storage_options=folder.options, **columns)

    def _column(self, saved: SavedResult, name: str, results: Results) -> Any:
        source = saved.source(name)
        if name == "labels" and source.dtype.kind == "i":
            source = Cast(source, np.dtype(np.int64))  # pyarrow joins only keys of one type
        values = Dataset(source)
        if rows := self.numbered.get(name):
            return rows.open(results).ids_of(values)
        return values.to_dask().map_blocks(_without_padding) if name == "ids" else values


def _column_name(array: str) -> str:
    return _COLUMNS.get(array, array)


def _without_padding(ids: np.ndarray) -> np.ndarray:
    return np.ma.masked_equal(ids, -1)


def require_new_columns(rows: Dataset, names: Iterable[str]) -> None:
    if (name := rows.identity()[0]) in names:
        raise ValueError(f"parquet would have two columns named {name!r}: the ids, and a result.")


def check_ids(exported: list[tuple[str, Input]], results: Results) -> list[tuple[str, Input]]:
    """Read the ids that some steps will write, so that a bad one is met before the work.

    Returns the rows that must wait for a result, each with its step's name.
    """
    waiting, checked = [], []
    for step, rows in exported:
        if any(isinstance(part, FromStep) and part.step not in results for part in rows.parts()):
            waiting.append((step, rows))
        elif rows.described not in checked:
            checked.append(rows.described)
            with within(f"step {step}"):
                if (ids := rows.open(results).ids) is not None:
                    mapped(_read_through, [ids[run.start : run.stop] for run in ids.runs()])
    return waiting


def _read_through(rows: Dataset) -> None:
    rows.read_here()
