"""The step that turns row numbers into ids."""

from collections.abc import Mapping
from typing import Any

from distgpu.formats.location import Location
from distgpu.formats.saved import SavedResult
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.saving import save_arrays
from distgpu.workflow.arguments import Parameters, step_key
from distgpu.workflow.checks import require_text, within
from distgpu.workflow.inputs import EarlierArray, Input, Promise, Selection
from distgpu.workflow.operation import Arguments, Operation, Quality
from distgpu.workflow.scope import Scope
from distgpu.workflow.tables import require_new_columns


class IdsOf(Operation):
    """Only Parquet has strings and nulls, so the step's own folder just says where that is."""

    call = Dataset.ids_of

    @property
    def parameters(self) -> Parameters:
        optional = step_key("data", default=None) | step_key("column", str, "ids")
        return step_key("rows") | optional | step_key("parquet")

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        arguments = super().check(step, scope)
        rows = arguments["rows"]
        if rows.stand_in.dtype.kind not in "iu":
            raise ValueError(f"rows must be row numbers, not {rows.stand_in.dtype} values.")
        with within("column", "column"):
            name = require_text(arguments["column"], "a name")
            if name == "storage_options":
                raise ValueError("that name is taken. Choose another.")
            require_new_columns(rows.stand_in, [name])
        return arguments | {"data": _numbered(rows, arguments["data"], scope)}

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        return Promise(target, {})

    def run(self, arguments: Arguments, target: Location, checkpoints: Location) -> str:
        rows, folder = arguments["rows"], arguments["parquet"]
        column = {arguments["column"]: arguments["data"].ids_of(rows)}
        rows.to_parquet(folder.url, storage_options=folder.options, **column)
        parameters = {"parquet": str(folder), "column": arguments["column"]}
        save_arrays(target, "ids_of", parameters, {})
        return str(folder)

    def load(self, saved: SavedResult, quality: Quality) -> str:
        return saved.parameters["parquet"]

    def figures(self, result: str) -> dict[str, str]:
        return {}


def _numbered(rows: Input, given: Input | None, scope: Scope) -> Input:
    """The rows that some numbers stand for. Looking them up in others would give wrong ids."""
    while isinstance(rows, Selection):
        rows = rows.whole
    known = scope.earlier[rows.step].numbered if isinstance(rows, EarlierArray) else {}
    if (name := getattr(rows, "name", "")) not in known:
        if given is None:
            raise ValueError("data is missing. Give the rows that these numbers stand for.")
        return given
    if (own := known[name]) is None:
        raise ValueError(
            f"rows: {rows.described} holds the index's own ids already. To write them, give its "
            "step a parquet."
        )
    if given and _picks(given.origin) != _picks(own):
        raise ValueError(
            f"data must have the same `rows` as the data that {rows.described} numbers."
        )
    if given and len(given.stand_in) != len(own.stand_in):
        raise ValueError(
            f"data has {len(given.stand_in):,} rows, and {rows.described} numbers "
            f"{len(own.stand_in):,}."
        )
    return given or own


def _picks(rows: Input) -> list[Any]:
    return [*_picks(rows.whole), rows.rows.described] if isinstance(rows, Selection) else []
