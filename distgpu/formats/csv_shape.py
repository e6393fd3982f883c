"""Tell from a text table's first rows how it is delimited, where it starts and what it holds."""

import re
from codecs import BOM_UTF8
from collections import Counter
from itertools import islice, pairwise, zip_longest
from typing import NamedTuple

import pyarrow as pa

from distgpu.formats.csv_lines import LONGEST_ROW_BYTES, Span, cells_of, rows_in, too_long
from distgpu.formats.file import File

_HEAD_BYTES = 1 << 17
_LEAST_ROWS, _MOST_ROWS = 8, 200
_DELIMITERS = "\t;|, "
"""The earlier is taken if two fit, since a comma or a space may also be inside a number."""
_WHOLE = re.compile(r"[+-]?[0-9]+")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_MEANT_AS_NUMBER = re.compile(
    r"[^\w/:]{0,4}\d[\d.,'\s\u2019]*(e[+-]?\d+)?[^\w/:]{0,3}"
    r"|[+-]?(nan|inf|infinity)|n/?a|null|none|#[a-z/0]+[!?]|#n/a",
    re.IGNORECASE,
)
"""Also those that will be refused, as $5 and N/A are. As text, their column would be left out."""
_NUMBER = pa.float64()


class Dialect(NamedTuple):
    newline: bytes
    delimiter: str
    decimal: str
    n_columns: int


class Shape(NamedTuple):
    dialect: Dialect
    start: Span
    """Where the first row of values starts."""
    schema: pa.Schema
    whole: set[str]
    """The columns that have only whole numbers so far."""


def shape_of(file: File, id_column: str | None) -> Shape | None:
    """None if it has no rows."""
    head, newline, rows = _head(file)
    stated = re.fullmatch(r'"?sep=(.)"?', rows[0][1]) if rows else None  # as Excel understands
    rows = rows[1:] if stated else rows
    delimiter = stated[1] if stated else _delimiter([row for _, row in rows])
    split = ((offset, cells_of(row, delimiter)) for offset, row in rows)
    if not (filled := [(offset, cells) for offset, cells in split if any(cells)]):
        return None
    offsets, table = (list(own) for own in zip(*filled, strict=True))
    width, _ = _most_usual(list(map(len, table)))
    while len(table) > 1 and _is_title(table[0], table[1], width):
        del offsets[0], table[0]
    if has_header := _is_header(table[0], _columns(table[1:], width), id_column, file):
        if not table[1:]:
            return None
        names = _names(table[0], table[1], width)
        del offsets[0], table[0]
    else:
        names = list(map(str, range(width)))
    columns = list(zip(names, _columns(table, len(names)), strict=True))
    # A column with a name and no values is not to be passed over as an unused one is.
    types = [
        _type_of(cells) if cells or not (has_header and n) else _NUMBER for n, cells in columns
    ]
    types = [
        pa.string() if _is_named(n, id_column) else t for n, t in zip(names, types, strict=True)
    ]
    numbers = [own for own, kind in zip(columns, types, strict=True) if kind == _NUMBER]
    whole = {name for name, cells in numbers if cells and all(map(_WHOLE.fullmatch, cells))}
    decimal = _decimal_mark([cell for _, cells in numbers for cell in cells], delimiter, file)
    return Shape(
        Dialect(newline, delimiter, decimal, len(names)),
        Span(offsets[0], 0, head.count(newline, 0, offsets[0])),
        pa.schema(zip(names, types, strict=True)),
        whole,
    )


def _head(file: File) -> tuple[bytes, bytes, list[tuple[int, str]]]:
    """Its first bytes, its line break, and its first rows with their offsets."""
    size = _HEAD_BYTES
    with file.opened() as handle:
        while True:
            head = handle.bytes_at(0, size)
            if b"\0" in head:
                raise ValueError(f"{file} has zero bytes, as UTF-16 has. Save it as UTF-8 text.")
            newline = b"\r" if b"\r" in head and b"\n" not in head else b"\n"
            skipped = len(BOM_UTF8) * head.startswith(BOM_UTF8)
            text = head[skipped:] + newline * (size >= file.size)
            rows = list(islice(rows_in(text, newline), _MOST_ROWS))
            if len(rows) >= _LEAST_ROWS or size >= min(file.size, LONGEST_ROW_BYTES):
                break
            size *= 8
    if len(rows) < 2 and text.count(b'"') % 2:  # The survey will name the stray quote.
        rows = list(islice(rows_in(text.replace(b'"', b"'"), newline), _MOST_ROWS))
    if size < file.size and len(rows) < 2:
        raise too_long(file, len(rows) + 1)
    return head, newline, [(offset + skipped, row) for offset, row in rows]


def _most_usual(values: list[int]) -> tuple[int, int]:
    """The most usual value and its count. A tie goes to the larger, as a title has few cells."""
    return Counter(sorted(values, reverse=True)).most_common(1)[0]


def _delimiter(rows: list[str]) -> str:
    bare = [re.sub(r'"[^"]*"', "", row).strip(" ") for row in rows] or [""]

    def fit(delimiter: str) -> int:
        count, n_rows = _most_usual([row.count(delimiter) for row in bare])
        is_inside = delimiter == " " and any(re.search(r"[,;\t|[]", row) for row in bare)
        return 0 if is_inside or not count else n_rows

    return max(_DELIMITERS, key=fit)


def _is_title(cells: list[str], below: list[str], width: int) -> bool:
    is_above_values = any(map(_is_value, below))
    if cells[0].startswith("#") and not _is_value(cells[0].replace(" ", "_")):
        return len(cells) != width or not is_above_values  # numpy.savetxt's header is a comment
    if _is_value(cells[0]) or any(cells[1:]) or width == 1:
        return False
    return not is_above_values or len(cells) == 1


def _names(header: list[str], below: list[str], width: int) -> list[str]:
    names = [header[0].removeprefix("#").strip() or header[0], *header[1:]]
    if len(names) == width - 1 and below[-1]:  # R gives its row names no name.
        return ["", *names]
    is_padded = len(below) == width and not any(names[width:])
    return (names[:width] if is_padded else names) + [""] * (width - len(names))


def _columns(rows: list[list[str]], width: int) -> list[list[str]]:
    """For each column, its cells that are not empty."""
    columns = zip_longest(*rows, [""] * width)
    return [[cell for cell in own if cell] for own in islice(columns, width)]


def _is_named(name: str, wanted: str | None) -> bool:
    return wanted is not None and name.casefold() == wanted.casefold()


def _is_list(cell: str) -> bool:
    return re.match(r"\[\s*[+-]?[0-9.]", cell) is not None and cell.endswith("]")


def _is_value(cell: str) -> bool:
    return _MEANT_AS_NUMBER.fullmatch(cell) is not None or _is_list(cell)


def _type_of(cells: list[str]) -> pa.DataType:
    if not cells:
        return pa.null()
    if 2 * sum(map(_is_value, cells)) < len(cells):
        return pa.string()
    return pa.list_(_NUMBER) if any(map(_is_list, cells)) else _NUMBER


def _is_header(first: list[str], below: list[list[str]], id_column: str | None, file: File) -> bool:
    """Numbers can be names too: pandas calls a NumPy array's columns 0, 1, 2."""
    if all(not _is_value(cell) or _is_named(cell, id_column) for cell in first):
        return True
    numeric = [own for own in zip(first, below, strict=False) if _type_of(own[1]) == _NUMBER]
    values = [cell for cell, _ in numeric if _is_value(cell)]
    if not numeric or not all(map(_WHOLE.fullmatch, values)):
        return False
    numbers = list(map(int, values))
    if any(after <= before for before, after in pairwise(numbers)):
        return False
    counts_up = numbers == list(range(len(numbers)))
    if len(values) < len(numeric):  # such as an index's name, or the lack of one
        return counts_up or any(cell and not _is_value(cell) for cell, _ in numeric)
    if any(_is_named(cell, id_column) and not _is_value(cell) for cell in first):
        return True
    cells = [cell for _, own in numeric for cell in own]
    n_whole = sum(_WHOLE.fullmatch(cell) is not None for cell in cells)
    if counts_up and (n_whole == 0 or (len(numbers) > 3 and 2 * n_whole < len(cells))):
        return True
    if (counts_up and len(numbers) > 1) or (len(numbers) > 2 and 4 * n_whole < len(cells)):
        raise ValueError(
            f"It is not clear whether the first row of {file} ({', '.join(values[:4])}) holds "
            "names or values. Start the file with a row of names such as x0, x1."
        )
    return False


def _decimal_mark(cells: list[str], delimiter: str, file: File) -> str:
    marked = {mark: [cell for cell in cells if mark in cell] for mark in ".,"}
    mark = "," if len(marked[","]) > len(marked["."]) else "."
    is_in_doubt = mark == "," or (delimiter == ";" and marked["."])
    if is_in_doubt and all(map(_GROUPED.fullmatch, marked[mark])):
        raise ValueError(
            f"{file} has numbers such as {marked[mark][0]}, whose {mark!r} may mark decimals or "
            "thousands. Save it with commas between cells, decimal points, and no thousands marks."
        )
    return mark
