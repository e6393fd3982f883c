"""Rows of a CSV or TSV file, parsed by pyarrow a block at a time."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from distgpu.formats.column_rows import Batches, ColumnRows, list_length, with_length
from distgpu.formats.columns import Layout, choose
from distgpu.formats.csv_lines import Span, cells_of, row_spans, rows_in, survey
from distgpu.formats.csv_shape import Shape, shape_of
from distgpu.formats.file import File
from distgpu.formats.source import TEXT, Opened, Request, parts_holding, row_bytes

_BLOCK_COPIES = 5
"""The text as it is fetched, without its blank lines, and unquoted in buffers that grow."""
_CELL_BYTES = 8
_COLUMN_BYTES = 4 << 10
_ID = np.dtype(np.int64)


def open_csv(file: File, request: Request) -> Opened | None:
    if (shape := shape_of(file, request.id_column)) is None:
        return None
    layout, ids = choose(shape.schema, request, file, shape.whole)
    spans = survey(file, shape.start, shape.dialect.newline, shape.dialect.delimiter)
    if not spans[-1].rows:
        return None
    if layout.row_shape is None:
        lists = next(CsvRows(file, shape, layout._replace(row_shape=(1,)), spans).blocks())
        layout = with_length(layout, list_length(lists), file)
    if ids:
        texts = CsvRows(file, shape, ids, spans).blocks()
        ids = ids._replace(dtype=_ID) if all(map(_are_integers, texts)) else ids
    id_rows = CsvRows(file, shape, ids, spans) if ids else None
    return Opened(CsvRows(file, shape, layout, spans), layout.names, id_rows, request.id_column)


def _are_integers(texts: pa.Array) -> bool:
    """Whether they would be written the same again, which 007 would not."""
    try:
        return _integers(texts).cast(pa.string()).equals(_without_point(texts))
    except pa.ArrowInvalid:
        return False


def _without_point(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, r"[.,]0+$", "")


def _integers(texts: pa.Array) -> pa.Array:
    return _without_point(texts).cast(pa.int64())


class CsvRows(ColumnRows):
    def __init__(self, file: File, shape: Shape, layout: Layout, spans: list[Span]) -> None:
        self._offsets, edges, self._lines = np.array(spans).T.copy()
        super().__init__(file, layout, edges)
        self._dialect = shape.dialect
        self._has_blanks = self._lines[-1] - self._lines[0] > edges[-1]
        self._places = {name: shape.schema.get_field_index(name) for name in layout.names}
        text, rows = (int(np.diff(own).max()) for own in (self._offsets, edges))
        parsed = rows * row_bytes(self.shape, TEXT if self.dtype in (TEXT, _ID) else _ID)
        self.overhead = (1 + layout.is_list) * (
            _BLOCK_COPIES * text + parsed
        ) + 2 * self._step_bytes
        self.overhead += self._dialect.n_columns * (rows * _CELL_BYTES + _COLUMN_BYTES)

    def blocks(self) -> Iterator[pa.Array]:
        """Its first column, a block at a time."""
        return (batch.column(0) for _, batch in self._batches(0, self.shape[0]))

    def _batches(self, start: int, stop: int) -> Batches:
        for index in parts_holding(start, stop, self._edges):
            first, end = self._edges[index : index + 2].tolist()
            text = self._text(index)
            try:
                batch = self._parsed(self._without_blanks(text))
            except pa.ArrowInvalid as error:
                raise self._first_fault(text, first) or self._file.damaged(error, first) from None
            if len(batch) != end - first:
                raise self._file.damaged("its lines end in different ways", first)
            del text
            yield first, batch
            del batch

    def _text(self, index: int) -> bytes:
        start, stop = self._offsets[index : index + 2].tolist()
        with self._file.opened() as handle:
            return handle.bytes_at(start, stop - start)

    def _without_blanks(self, text: bytes) -> bytes:
        """pyarrow passes over an empty line, but not one of spaces."""
        if not self._has_blanks:
            return text
        text += self._dialect.newline
        spans = zip(*row_spans(text, self._dialect.newline), strict=True)
        return b"".join(text[start:end] for start, end in spans)

    def _parsed(self, text: bytes) -> pa.RecordBatch:
        dialect, places = self._dialect, list(map(str, self._places.values()))
        is_text = self.dtype in (TEXT, _ID) or self._layout.is_list
        value_type = pa.string() if self.dtype == TEXT else pa.from_numpy_dtype(self._parsed_type)
        names = list(map(str, range(dialect.n_columns)))
        table = csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
            csv.ConvertOptions(
                column_types=dict.fromkeys(places, pa.string() if is_text else value_type),
                include_columns=places,
                null_values=[""],
                strings_can_be_null=True,
                decimal_point=dialect.decimal,
            ),
        )
        (batch,) = table.combine_chunks().to_batches()
        if not is_text:
            return batch.rename_columns(list(self._places))
        column = pc.ascii_trim_whitespace(batch.column(0))
        if self._layout.is_list:
            spaced = pc.replace_substring(pc.ascii_trim(column, "[] \r\n"), ",", " ")
            column = pc.ascii_split_whitespace(spaced).cast(pa.list_(value_type))
        elif self.dtype == _ID:
            column = _integers(column)
        return pa.record_batch([column], list(self._places))

    @property
    def _parsed_type(self) -> np.dtype:
        return np.dtype(np.float64) if self.dtype == np.float16 else self.dtype

    def _first_fault(self, text: bytes, first: int) -> ValueError | None:
        """Find the row and the column of a fault, which pyarrow does not name."""
        newline, delimiter, decimal, n_columns = self._dialect
        mark = re.escape("." if self._layout.is_list else decimal)
        number = rf"[+-]?(([0-9]+{mark}?[0-9]*|{mark}[0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)|"
        is_number = re.compile(number, re.IGNORECASE).fullmatch
        for row, (_, line) in enumerate(rows_in(text + newline, newline), first):
            if len(cells := cells_of(line, delimiter)) != n_columns:
                return self._bad_row(row, f"{len(cells):,} cells, where others have {n_columns:,}")
            for name, place in self._places.items():
                cell = cells[place]
                if self.dtype == TEXT and "\ufffd" in cell:
                    return self._bad_row(row, f"text in column {name!r} that is not UTF-8")
                values = re.split(r"[\s,]+", cell.strip("[]")) if self._layout.is_list else [cell]
                bad = next((value for value in values if not is_number(value)), None)
                if bad and self.dtype != TEXT:
                    fault = f"{bad[:40]!r} in column {name!r}, which is not a plain number"
                    return self._bad_row(row, fault)
        return None

    def _bad_row(self, row: int, fault: str) -> ValueError:
        (index,), newline = parts_holding(row, row + 1, self._edges), self._dialect.newline
        text = self._text(index) + newline
        start = row_spans(text, newline)[0][row - self._edges[index]]
        line = self._lines[index] + text.count(newline, 0, start) + 1
        return ValueError(
            f"Row {row:,} of {self._file} (line {line:,}) has {fault}. Mend that line or delete it."
        )
