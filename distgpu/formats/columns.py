"""Choose the columns of a table that hold its rows and its ids."""

import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distgpu.formats.source import TEXT, Request, listed

_NO_DIMENSION = re.compile(
    r"(?i:(.*[\W_])?(id|idx|index|key|row|label|class|target|cluster)|unnamed: \d+|)|.*[a-z]I[dD]"
)


class Layout(NamedTuple):
    """Where a source's values are in a table."""

    names: tuple[str, ...]
    dtype: np.dtype
    row_shape: tuple[int, ...] | None
    """None for lists whose length the schema does not tell."""
    is_list: bool = False


def choose(
    schema: pa.Schema, request: Request, place: object, whole: Collection[str] | None = None
) -> tuple[Layout, Layout | None]:
    """The layouts of the rows and any ids. `whole` names the integer columns, if types do not."""
    table, ids = _Table(schema, place), None
    id_column = None if request.id_column is None else table.spelt(request.id_column)
    if id_column is not None:
        kind = table.type_of(id_column)
        if not (_is_text(kind) or pa.types.is_integer(kind)):
            raise ValueError(
                f"Column {id_column!r} of {place} holds {kind}, and ids must be integers "
                "or strings."
            )
        ids = table.single(id_column)
    column = request.column
    if column is None:
        column = table.plausible(id_column, whole)
    elif not isinstance(column, str):
        column = tuple(map(table.spelt, column))
    elif (column := table.spelt(column)) not in table.types:
        names = (name for name in table.types if name != id_column)
        column = tuple(name for name in names if fnmatchcase(name, str(column))) or column
    rows = table.single(column) if isinstance(column, str) else table.dimensions(column)
    is_cast = request.dtype is not None and rows.dtype != TEXT
    return rows._replace(dtype=request.dtype) if is_cast else rows, ids  # type: ignore[arg-type]


class _Table:
    def __init__(self, schema: pa.Schema, place: object) -> None:
        self.types = dict(zip(schema.names, map(_plain, schema.types), strict=True))
        self._counts, self._place = Counter(schema.names), place
        self._index = (schema.pandas_metadata or {}).get("index_columns", [])

    def spelt(self, name: str) -> str:
        """A column's name as the table spells it, if only its case differs."""
        if name in self.types:
            return name
        alike = [own for own in self.types if own.casefold() == name.casefold()]
        return alike[0] if len(alike) == 1 else name

    def type_of(self, name: str) -> pa.DataType:
        if name not in self.types:
            raise ValueError(f"{self._place} has no column {name!r}. It has {listed(self.types)}.")
        if self._counts[name] > 1:
            raise ValueError(f"{self._place} has several columns named {name!r}. Rename them.")
        return self.types[name]

    def single(self, name: str) -> Layout:
        if _is_text(kind := self.type_of(name)):
            return Layout((name,), TEXT, ())
        if _is_vector(kind):
            size = (kind.list_size,) if pa.types.is_fixed_size_list(kind) else None
            return Layout((name,), _numpy_type(kind.value_type), size, is_list=True)
        return self.dimensions([name])._replace(row_shape=())

    def dimensions(self, names: Sequence[str]) -> Layout:
        if len(names) == 1 and _is_vector(self.type_of(names[0])):
            return self.single(names[0])
        for name in names:
            if not _is_number(kind := self.type_of(name)):
                raise ValueError(
                    f"Column {name!r} of {self._place} holds {kind}. Rows are one column of lists "
                    "of numbers, or a column of numbers for each dimension."
                )
        dtype = np.result_type(*map(_numpy_type, {self.types[name] for name in names}))
        # Thousands of files may each have the same thousand names.
        return Layout(tuple(map(sys.intern, names)), dtype, (len(names),))

    def plausible(
        self, id_column: str | None, whole: Collection[str] | None
    ) -> str | tuple[str, ...]:
        types = {n: t for n, t in self.types.items() if n != id_column and n not in self._index}
        vectors = [name for name, kind in types.items() if _is_vector(kind)]
        if len(vectors) > 1:
            raise ValueError(
                f"{self._place} has several columns of vectors: {listed(vectors)}. Choose one "
                "with `column`."
            )
        numbers = [name for name, kind in types.items() if _is_number(kind)]
        numbers = [name for name in numbers if types[name] != pa.bool_()] or numbers
        if len(found := vectors or numbers) == 1:
            return found[0]
        if not found:
            kinds = (f"{name}: {kind}" for name, kind in self.types.items())
            raise ValueError(f"{self._place} has no column of numbers. It has {listed(kinds)}.")
        # A dimension with a word in it must not be passed over as text.
        if series := _series(numbers):
            known = set(numbers)
            names = list(types)
            if series == "#":  # With no names to go by, text at either end is no dimension.
                names = names[names.index(numbers[0]) : names.index(numbers[-1]) + 1]
            numbers = [name for name in names if name in known or _stem(name) == series]
        if whole is None:
            whole = {name for name in numbers if pa.types.is_integer(types[name])}
        if odd := _odd_ones(numbers, whole):
            rest = [name for name in numbers if name not in odd]
            raise ValueError(
                f"It is not clear which columns of {self._place} are dimensions: {listed(odd)} "
                f"may not belong with {listed(rest)}. Name the ids with `id_column`, or the "
                'dimensions with `column`, as a list or as a pattern such as "x*" or "*".'
            )
        return tuple(numbers)


def _stem(name: str) -> str:
    return re.sub(r"[0-9]+", "#", name)


def _series(names: list[str]) -> str | None:
    """What the most names have in common, if they are numbered as x0 and x1 are."""
    ((stem, count),) = Counter(map(_stem, names)).most_common(1)
    return stem if count > 1 and "#" in stem else None


def _odd_ones(names: list[str], whole: Collection[str]) -> list[str]:
    """The columns that may be ids or labels, which would spoil every distance unnoticed."""
    series = _series(names)
    odd = [name for name in names if _stem(name) != series]
    if series and (odd or series != "#"):
        return odd
    odd = [name for name in names if _NO_DIMENSION.fullmatch(name)]
    integers = [name for name in names if name in whole]
    is_mixed = len(integers) < len(names) and (not series or len(integers) <= 2)
    return odd or (integers if is_mixed else [])


def _plain(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal
    return any(test(kind) for test in tests)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_vector(kind: pa.DataType) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(kind) for test in tests) and _is_number(kind.value_type)


def _numpy_type(kind: pa.DataType) -> np.dtype:
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64)
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.byte_width}")
