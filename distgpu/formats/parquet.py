"""Rows of a Parquet file. A row group can be decoded only from its start."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distgpu.backend.arrays import MOST_READERS, PIECE_BYTES
from distgpu.formats.column_rows import Batches, ColumnRows, decoding, list_length, with_length
from distgpu.formats.columns import Layout, choose
from distgpu.formats.file import REMOTE_COPIES, File
from distgpu.formats.source import Opened, Request, joined_edges, parts_holding, row_bytes

_LOCAL_BUFFER, _REMOTE_BUFFER = 1 << 16, 8 << 20
_FOOTER_GROWTH = 16
"""From a footer's size in the file to its size in memory."""
_PAGE_COPIES = 4
"""A page as it is stored and unpacked, and a dictionary in both forms."""
_STEP_COPIES = 6
"""Values and their levels, in buffers that grow by doubling."""
_LONG_CHUNK_BYTES = 32 << 20
_SAMPLE_ROWS = 256


def open_parquet(file: File, request: Request) -> Opened | None:
    with decoding(file), _reader(file) as reader:
        footer = reader.metadata
        if not footer.num_rows:
            return None
        layout, ids = choose(reader.schema_arrow, request, file)
        if layout.row_shape is None:
            layout = with_length(layout, _list_length(reader, layout.names[0]), file)
        rows, id_rows = (own and ParquetRows(file, own, footer) for own in (layout, ids))
    opened = Opened(rows, layout.names, id_rows, request.id_column)  # type: ignore[arg-type]
    return opened._replace(null_ids=_null_count(footer, ids.names[0]) if ids else 0)


class ParquetRows(ColumnRows):
    def __init__(self, file: File, layout: Layout, footer: pq.FileMetaData) -> None:
        groups = _groups(footer)
        starts = np.cumsum([0, *(group.num_rows for group in groups)])
        size = row_bytes((0, *(layout.row_shape or ())), layout.dtype)
        super().__init__(file, layout, joined_edges(starts, PIECE_BYTES // size))
        if len(layout.names) > 1:
            # Each column holds its pages at once, and a remote piece is fetched in one go.
            sizes = np.cumsum([0, *(group.total_byte_size for group in groups)])
            fetched = (
                0 if file.location.is_local else np.diff(sizes[starts.searchsorted(self._edges)])
            )
            pages = _PAGE_COPIES * np.diff(sizes).max() + REMOTE_COPIES * np.max(fetched)
        else:
            leaf = _leaf(footer, layout.names[0])
            chunks = (group.column(leaf) for group in groups)
            pages = _page_bytes(file, max(chunks, key=lambda chunk: chunk.total_uncompressed_size))
        footer_bytes = _FOOTER_GROWTH * footer.serialized_size
        self.overhead = int(pages) + footer_bytes + _STEP_COPIES * self._step_bytes

    def _batches(self, start: int, stop: int) -> Batches:
        footer, starts = _footer(self._file)
        if starts[-1] != self.shape[0]:
            raise self._file.changed()
        groups = parts_holding(start, stop, starts)
        names, first = list(dict.fromkeys(self._layout.names)), int(starts[groups.start])
        with _reader(self._file, footer, is_wide=len(names) > 1) as reader:
            for batch in reader.iter_batches(self._step, groups, names, use_threads=False):
                yield first, batch
                first += len(batch)


@lru_cache(MOST_READERS)
def _footer(file: File) -> tuple[pq.FileMetaData, np.ndarray]:
    """The footer and its row groups' edges. Every piece needs them, and they grow with the file."""
    with _reader(file) as reader:
        return reader.metadata, np.cumsum([0, *(g.num_rows for g in _groups(reader.metadata))])


@contextmanager
def _reader(
    file: File, footer: pq.FileMetaData | None = None, is_wide: bool = False
) -> Iterator[pq.ParquetFile]:
    is_local = file.location.is_local
    with pa.OSFile(file.location.url) if is_local else file.opened() as stream:
        yield pq.ParquetFile(
            stream,
            metadata=footer,
            buffer_size=_LOCAL_BUFFER if is_local else _REMOTE_BUFFER,
            pre_buffer=is_wide and not is_local,
            page_checksum_verification=True,
        )


def _groups(footer: pq.FileMetaData) -> list[pq.RowGroupMetaData]:
    return [footer.row_group(index) for index in range(footer.num_row_groups)]


def _leaf(footer: pq.FileMetaData, name: str) -> int:
    """Where a column of values or of lists is among the stored ones."""
    paths = [footer.schema.column(index).path for index in range(footer.num_columns)]
    if name in paths:
        return paths.index(name)
    lists = (i for i, path in enumerate(paths) if path.startswith(f"{name}."))
    return next(index for index in lists if footer.schema.column(index).max_repetition_level)


def _null_count(footer: pq.FileMetaData, name: str) -> int:
    """How many nulls a column has, as far as its statistics tell."""
    leaf = _leaf(footer, name)
    statistics = (group.column(leaf).statistics for group in _groups(footer))
    return sum(own.null_count or 0 for own in statistics if own)


def _list_length(reader: pq.ParquetFile, name: str) -> int:
    """The lists' length: from the footer, unless its counts show null or ragged rows."""
    leaf, groups = _leaf(reader.metadata, name), _groups(reader.metadata)
    counts = {divmod(g.column(leaf).num_values, g.num_rows) for g in groups if g.num_rows}
    length, rest = counts.pop()
    if length > 1 and not rest and not counts:  # A null counts as one value.
        return length
    batches = reader.iter_batches(_SAMPLE_ROWS, columns=[name], use_threads=False)
    return next(filter(None, (list_length(batch[name]) for batch in batches)), 0)


def _page_bytes(file: File, chunk: pq.ColumnChunkMetaData) -> int:
    """What reading a column's longest chunk holds. Some writers make a chunk one page."""
    page = chunk.total_uncompressed_size
    if page > _LONG_CHUNK_BYTES:
        with file.opened() as handle:
            first = _stated_size(handle.bytes_at(chunk.data_page_offset, 16))
        dictionary = chunk.data_page_offset - (
            chunk.dictionary_page_offset or chunk.data_page_offset
        )
        page = min(page, max(2 * first, 2 * dictionary, _LONG_CHUNK_BYTES // _PAGE_COPIES))
    if file.location.is_local:
        return _PAGE_COPIES * page + _LOCAL_BUFFER
    return _PAGE_COPIES * page + REMOTE_COPIES * max(page, _REMOTE_BUFFER)


def _stated_size(header: bytes) -> int:
    """A page's unpacked size, which pyarrow does not show: a zigzag varint from its fourth byte."""
    size = 0
    for place, byte in enumerate(header[3:]):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return size >> 1
