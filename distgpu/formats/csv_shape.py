"""Tell from a text table's first rows how it is delimited, where it starts and what it holds."""

import re
from codecs import BOM_UTF8
from collections import Counter
from itertools import islice, pairwise, zip_longest
from typing import NamedTuple

import pyarrow as pa

from distgpu.formats.csv_lines import LONGEST_ROW_BYTES, Span, cells_of, rows_in, too_long
from distgpu.formats.file import File
from distgpu.formats.source import Request

_HEAD_BYTES = 1 << 17
_LEAST_ROWS, _MOST_ROWS = 8, 200
_DELIMITERS = "\t;|, "
"""The earlier is taken if two fit, since a comma or a space may also be inside a number."""
_WHOLE = re.compile(r"[+-]?[0-9]+")
_MEANT_AS_NUMBER = re.compile(
    r"[^\w/:]{0,4}[0-9][0-9.,'\s\u2019]*(e[+-]?[0-9]+)?[^\w/:]{0,3}"
    r"|[+-]?(nan|inf|infinity)|n/?a|null|none|#[a-z/0!?]+",
    re.IGNORECASE,
)
"""Also those that will be refused, as $5 and N/A are. As text, their column would be left out."""
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class Dialect(NamedTuple):
    newline: bytes
    delimiter: str
    decimal: str
    n_columns: int


class Shape(NamedTuple):
    dialect: Dialect
    start: Span
    """Of what comes before the first row of values."""
    schema: pa.Schema
    whole: set[str]
    """The columns that have only whole numbers so far."""


def shape_of(file: File, request: Request) -> Shape | None:
    """None if it has no rows."""
    head, newline, rows = _head(file)
    stated = re.fullmatch(r'"?sep=(.)"?', rows[0][1]) if rows else None
    rows = rows[bool(stated) :]
    delimiter = stated[1] if stated else _delimiter([row for _, row in rows])
    table = [(offset, cells_of(row, delimiter)) for offset, row in rows]
    table = [(offset, cells) for offset, cells in table if any(cells)]
    if not table:
        return None
    width = _most_usual([len(cells) for _, cells in table])[0]
    while len(table) > 1 and _is_title(table[0][1], table[1][1], width):
        del table[0]
    first, *body = (cells for _, cells in table)
    columns = _columns([cells for cells in body if len(cells) == width] or body or [first])
    if _is_header(first, columns, request, file, bool(body)):
        if not body:
            return None
        names = [first[0].removeprefix("#").strip() or first[0], *first[1:]]
        names[:0] = [""] * (len(names) == width - 1 and body[0][-1] != "")  # R's row names
        names += [""] * (width - len(names))
        offset = next(offset for offset, _ in rows if offset > table[0][0])
    else:
        names, offset = [str(index) for index in range(width)], table[0][0]
        columns = _columns([first, *body])
    types = [_type_of(columns[i] if i < len(columns) else []) for i in range(len(names))]
    for index, name in enumerate(names):  # A named column with no values is not to be left out.
        if types[index] == pa.null() and name and name != str(index):
            types[index] = pa.float64()
    numbers = {
        n: own for n, own, t in zip(names, columns, types, strict=False) if t == pa.float64()
    }
    whole = {name for name, own in numbers.items() if own and all(map(_WHOLE.fullmatch, own))}
    numbers.pop(request.id_column or "", None)
    decimal = _decimal_mark([cell for own in numbers.values() for cell in own], delimiter, file)
    fields = [
        (n, pa.string() if n == request.id_column else t) for n, t in zip(names, types, strict=True)
    ]
    start = Span(offset, 0, head.count(newline, 0, offset))
    return Shape(Dialect(newline, delimiter, decimal, len(names)), start, pa.schema(fields), whole)


def _head(file: File) -> tuple[bytes, bytes, list[tuple[int, str]]]:
    """Its first bytes, its line break, and its first rows with their offsets."""
    size = _HEAD_BYTES
    with file.opened() as handle:
        while True:
            head = handle.bytes_at(0, size)
            if b"\0" in head:
                raise ValueError(f"{file} is not UTF-8 text, and may be UTF-16. Save it as UTF-8.")
            newline = b"\r" if b"\r" in head and b"\n" not in head else b"\n"
            skipped = len(BOM_UTF8) * head.startswith(BOM_UTF8)
            text = head[skipped:] + newline * (size >= file.size)
            rows = list(islice(rows_in(text, newline), _MOST_ROWS))
            if len(rows) < 2 and b'"' in text:  # The survey names a stray quote.
                rows = list(islice(rows_in(text.replace(b'"', b"'"), newline), _MOST_ROWS))
            if len(rows) >= _LEAST_ROWS or size >= min(file.size, LONGEST_ROW_BYTES):
                break
            size *= 8
    if size < file.size and not rows:
        raise too_long(file, 1)
    return head, newline, [(offset + skipped, row) for offset, row in rows]


def _most_usual(values: list[int]) -> tuple[int, int]:
    """With its count. Of two as usual, the later, which is further from any title."""
    return Counter(values[::-1]).most_common(1)[0]


def _delimiter(rows: list[str]) -> str:
    bare = [re.sub(r'"[^"]*"', "", row).strip(" ") for row in rows if row.strip()] or [""]

    def fit(delimiter: str) -> int:
        count, n_rows = _most_usual([row.count(delimiter) for row in bare])
        is_inside = delimiter == " " and any(re.search(r"[,;\t|[]", row) for row in bare)
        return 0 if is_inside or not count else n_rows

    return max(_DELIMITERS, key=fit) if any(map(fit, _DELIMITERS)) else "\t"


def _is_title(cells: list[str], below: list[str], width: int) -> bool:
    if any(map(_is_meant_as_number, cells)) and not cells[0].startswith("# "):
        return False
    if cells[0].startswith("#"):  # numpy.savetxt writes its header as a comment
        return len(cells) != width or not any(map(_is_meant_as_number, below))
    return (
        width > 1
        and not any(cells[1:])
        and any(below[1:])
        and (width > 2 or len(cells) == width or not any(map(_is_meant_as_number, below)))
    )


def _columns(rows: list[list[str]]) -> list[list[str]]:
    """The cells of each that are not empty."""
    return [[cell for cell in own if cell] for own in zip_longest(*rows)]


def _is_meant_as_number(cell: str) -> bool:
    return _MEANT_AS_NUMBER.fullmatch(cell) is not None


def _is_list(cell: str) -> bool:
    return re.match(r"\[\s*[+-]?[0-9.]", cell) is not None and cell.endswith("]")


def _type_of(cells: list[str]) -> pa.DataType:
    if not cells:
        return pa.null()
    if 2 * sum(map(_is_list, cells)) >= len(cells):
        return pa.list_(pa.float64())
    return pa.float64() if 2 * sum(map(_is_meant_as_number, cells)) >= len(cells) else pa.string()


def _is_header(
    first: list[str], columns: list[list[str]], request: Request, file: File, has_body: bool
) -> bool:
    """Numbers can be names too: pandas calls a NumPy array's columns 0, 1, 2."""
    is_value = [_is_meant_as_number(cell) or _is_list(cell) for cell in first]
    if not any(is_value) or (request.id_column in first and not request.id_column.isdigit()):
        return True
    numeric = [
        own
        for own in zip(first, is_value, columns, strict=False)
        if _type_of(own[2]) == pa.float64()
    ]
    values = [cell for cell, is_number, _ in numeric if is_number]
    if not has_body or not values or not all(map(_WHOLE.fullmatch, values)):
        return False
    numbers = list(map(int, values))
    if any(after <= before for before, after in pairwise(numbers)):
        return False
    counts_up = numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
    if len(values) < len(numeric):
        return counts_up or any(cell and not is_number for cell, is_number, _ in numeric)
    below = [cell for _, _, cells in numeric for cell in cells]
    fractions = sum(not _WHOLE.fullmatch(cell) for cell in below) / len(below)
    if numbers == list(range(len(numbers))) and fractions > 1 / 2:
        return True
    if len(numbers) > 1 and (
        numbers == list(range(len(numbers))) or (fractions > 1 / 2 and len(numbers) > 2)
    ):
        raise ValueError(
            f"It is not clear whether the first row of {file} ({', '.join(first[:4])}...) holds "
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
