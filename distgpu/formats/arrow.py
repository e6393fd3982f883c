"""Rows of an Arrow file, as Feather writes it, or of a stream, as Hugging Face's datasets do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distgpu.formats.arrow_messages import FILE_SIGNATURE, Batch, batches_in
from distgpu.formats.column_rows import Batches, ColumnRows, decoding, list_length, with_length
from distgpu.formats.columns import Layout, choose
from distgpu.formats.file import REMOTE_COPIES, File
from distgpu.formats.source import Opened, Request, joined_edges, parts_holding, row_bytes

PIECE_BYTES = 32 << 20
_STEP_COPIES = 2
_BATCH_RECORD_BYTES = 64
_CODEC_BYTES = 4 << 20


class _Reader(NamedTuple):
    """Some columns of a file."""

    file: File
    has_footer: bool
    fields: list[int] | None = None

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, Any]]:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=self.fields)
        location = self.file.location
        with pa.memory_map(location.url) if location.is_local else self.file.opened() as stream:
            opening = pa.ipc.open_file if self.has_footer else pa.ipc.open_stream
            yield stream, opening(stream, options=options)

    def batches(self, indices: range, offsets: Sequence[int], seeks_first: bool) -> Iterator[Any]:
        with self.opened() as (stream, reader):
            if self.has_footer:
                yield from map(reader.get_batch, indices)
                return
            if indices.start:
                if not seeks_first:  # Dictionaries must be read before any batch.
                    reader.read_next_batch()
                stream.seek(offsets[indices.start])
            for _, batch in zip(indices, reader, strict=False):
                yield batch
                del batch


def open_arrow(file: File, request: Request) -> Opened | None:
    with file.opened() as handle:
        reader = _Reader(file, handle.bytes_at(0, len(FILE_SIGNATURE)) == FILE_SIGNATURE)
    with decoding(file), reader.opened() as (_, opened):
        schema = opened.schema
    batches = batches_in(file, reader.has_footer)
    if not any(batch.n_rows for batch in batches):
        return None
    layout, ids = choose(schema, request, file)
    if layout.row_shape is None:
        with decoding(file):
            layout = with_length(layout, _list_length(reader, schema, layout, batches), file)
    rows = ArrowRows(reader, schema, layout, batches)
    id_rows = ArrowRows(reader, schema, ids, batches) if ids else None
    return Opened(rows, layout.names, id_rows, request.id_column)


class ArrowRows(ColumnRows):
    _step_scale = 8  # Nothing is decoded in steps, so longer ones only save calls.

    def __init__(
        self, reader: _Reader, schema: pa.Schema, layout: Layout, batches: list[Batch]
    ) -> None:
        file, fields = reader.file, sorted(set(map(schema.get_field_index, layout.names)))
        self._starts = np.cumsum([0, *(batch.n_rows for batch in batches)])
        self._offsets = np.array([batch.offset for batch in batches])
        self._has_dictionaries = any(
            pa.types.is_dictionary(t) for f in schema for t in _tree(f.type)
        )
        if not reader.has_footer and any(pa.types.is_dictionary(schema[i].type) for i in fields):
            raise ValueError(
                f"{file} is a stream whose column {layout.names[0]!r} has a dictionary, so it "
                "cannot be read in parts. Write it with pyarrow.feather, or as Parquet."
            )
        shape, n_rows = (0, *(layout.row_shape or ())), int(self._starts[-1])
        step = max(1, PIECE_BYTES // row_bytes(shape, layout.dtype))
        is_packed = any(batch.is_compressed for batch in batches)
        is_mapped = file.location.is_local and not is_packed
        # To leave columns out, pyarrow copies the others, even from a mapped file.
        is_whole = is_mapped or len(fields) == len(schema)
        self._reader = reader if is_whole else reader._replace(fields=fields)
        edges = np.r_[:n_rows:step, n_rows] if is_mapped else joined_edges(self._starts, step)
        super().__init__(file, layout, edges)
        self.overhead = _STEP_COPIES * self._step_bytes + _BATCH_RECORD_BYTES * len(batches)
        stored = max(batch.size for batch in batches)
        if not file.location.is_local:
            self.overhead += REMOTE_COPIES * stored
        if is_packed:
            size = max(_stored_bytes(schema[i].type, layout) for i in fields) * len(fields)
            self.overhead += size * int(np.diff(self._starts).max()) + stored + _CODEC_BYTES

    def _batches(self, start: int, stop: int) -> Batches:
        starts = self._starts
        indices = parts_holding(start, stop, starts)
        batches = self._reader.batches(indices, self._offsets.tolist(), not self._has_dictionaries)
        for index in indices:
            batch, length = next(batches, None), starts[index + 1] - starts[index]
            if batch is None or len(batch) != length:
                raise self._file.changed()
            first = max(start, int(starts[index]))
            batch = batch.select(list(dict.fromkeys(self._layout.names))).slice(
                first - starts[index], stop - first
            )
            batch.validate(full=True)  # Nothing else checks a list's offsets.
            yield first, batch
            del batch


def _tree(kind: pa.DataType) -> Iterator[pa.DataType]:
    """A type and those nested in it, in the order of their arrays in a batch."""
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    yield kind
    for index in range(kind.num_fields):
        yield from _tree(kind.field(index).type)


def _stored_bytes(kind: pa.DataType, layout: Layout) -> int:
    """The bytes of one row of a column, with its offset or its share of the validity bits."""
    *_, leaf = _tree(kind)
    try:
        value_bits = leaf.bit_width + 1
    except ValueError:  # strings
        return row_bytes((), layout.dtype)
    if not layout.is_list:
        return -(-value_bits // 8)
    return 9 + value_bits * (layout.row_shape or (1,))[0] // 8


def _list_length(reader: _Reader, schema: pa.Schema, layout: Layout, batches: list[Batch]) -> int:
    """The lists' length: from the metadata, unless its counts show null or ragged rows."""
    field = schema.get_field_index(layout.names[0])
    values = 1 + sum(len(list(_tree(kind))) for kind in schema.types[:field])
    counts = {divmod(batch.lengths[values], batch.n_rows) for batch in batches if batch.n_rows}
    length, rest = counts.pop()
    if not rest and not counts:
        return length
    for batch in reader._replace(fields=[field]).batches(range(len(batches)), [], True):
        batch.validate(full=True)
        if length := list_length(batch.column(0)):
            return length
    return 0
