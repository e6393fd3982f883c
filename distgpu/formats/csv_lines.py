"""Find the rows of a delimited text file, whose quoted cells may hold line breaks."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distgpu.formats.file import File

BLOCK_BYTES = 8 << 20
LONGEST_ROW_BYTES = 64 << 20
_QUOTE, _RETURN, _SPACE = b'"\r '
_FILLER = b" \t\r\n\x1a,;|"
"""All that a spreadsheet's unused rows hold."""
_TAIL_BYTES = 1 << 20
_SUMMARY = re.compile(r"(Total|TOTAL|Grand [Tt]otal|Subtotal|Sum|SUM|Average|Mean)s?:?")


class Span(NamedTuple):
    """The end of a block of rows: the bytes, rows and lines of the file up to there."""

    offset: int
    rows: int
    lines: int


def row_spans(block: bytes, newline: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Where each row that is not empty starts and ends. A last one with no line break is left."""
    values = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(values == ord(newline))
    if b'"' in block:
        ends = ends[np.flatnonzero(values == _QUOTE).searchsorted(ends) % 2 == 0]
    starts = np.r_[0, ends + 1][:-1]
    is_filled = ends - starts > (values[ends - 1] == _RETURN)
    for row in np.flatnonzero(values[starts] == _SPACE):
        is_filled[row] = bool(block[starts[row] : ends[row]].strip(b" \r"))
    return starts[is_filled], ends[is_filled] + 1


def rows_in(block: bytes, newline: bytes) -> Iterator[tuple[int, str]]:
    """Each row's offset and text."""
    for start, end in zip(*(own.tolist() for own in row_spans(block, newline)), strict=True):
        yield start, block[start:end].decode(errors="replace").rstrip("\r\n")


def cells_of(row: str, delimiter: str) -> list[str]:
    if '"' not in row:
        return [cell.strip() for cell in row.split(delimiter)]
    d = re.escape(delimiter)
    found = re.findall(rf'{d}(?:"((?:[^"]+|"")*+)"|([^{d}]*))', delimiter + row)
    return [(quoted.replace('""', '"') or plain).strip() for quoted, plain in found]


def survey(file: File, start: Span, newline: bytes, delimiter: str) -> list[Span]:
    """Read a file from `start` on, and cut it into blocks of rows."""
    spans, size = [start], BLOCK_BYTES
    with file.opened() as handle:
        tail_start = max(start.offset, file.size - _TAIL_BYTES)
        end = tail_start + _used_length(handle.bytes_at(tail_start, _TAIL_BYTES), file, delimiter)
        while (offset := spans[-1].offset) < end:
            block = handle.bytes_at(offset, min(size, end - offset))
            is_last = offset + len(block) == end
            block += newline * is_last
            if (stray := _stray_quote(block, delimiter, is_last)) is not None:
                raise ValueError(
                    f"Line {spans[-1].lines + block.count(newline, 0, stray) + 1:,} of {file} has "
                    "a quote that is never closed, or is inside a cell with none around it. Put "
                    "such a cell in quotes, and double those inside it."
                )
            _, ends = row_spans(block, newline)
            if len(ends):
                length = int(ends[-1])
                lines = np.count_nonzero(np.frombuffer(block, np.uint8, length) == ord(newline))
                _, rows, earlier = spans[-1]
                spans.append(
                    Span(min(offset + length, end), rows + len(ends), earlier + int(lines))
                )
            size = BLOCK_BYTES if len(ends) else 2 * size
            if is_last:
                break
            if size > LONGEST_ROW_BYTES:
                raise too_long(file, spans[-1].lines + 1)
    return spans


def _used_length(tail: bytes, file: File, delimiter: str) -> int:
    """How much of a file's last bytes comes before the end of its last row."""
    last = len(tail.rstrip(_FILLER))
    start = max(tail.rfind(newline, 0, last) for newline in b"\r\n") + 1
    label = next(filter(None, cells_of(tail[start:last].decode(errors="replace"), delimiter)), "")
    if _SUMMARY.fullmatch(label):
        raise ValueError(
            f"The last row of {file} is called {label!r}, and may sum up the others. Delete it, or "
            "if it is a row like them, move it up."
        )
    return last and last + len(re.split(rb"[\r\n\x1a]", tail[last:])[0])


def too_long(file: File, line: int) -> ValueError:
    return ValueError(
        f"The row at line {line:,} of {file} is over the limit of {LONGEST_ROW_BYTES >> 20} MiB. "
        "Check that its quotes are closed."
    )


def _stray_quote(block: bytes, delimiter: str, is_last: bool) -> int | None:
    """Rows are found by counting quotes, so each that opens must be at the start of a cell."""
    if b'"' not in block:
        return None
    values = np.frombuffer(block, np.uint8)
    quotes = np.flatnonzero(values == _QUOTE)
    opening = quotes[::2]
    is_stray = ~np.isin(values[opening - 1], list(f'{delimiter}\r\n"'.encode())) & (opening > 0)
    if is_stray.any():
        return int(opening[is_stray.argmax()])
    return int(quotes[-1]) if is_last and len(quotes) % 2 else None
