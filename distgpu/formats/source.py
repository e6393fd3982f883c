"""What the runtime needs of any store of rows."""

from typing import Protocol

import numpy as np


class Source(Protocol):
    """Rows in storage. A source is small, pickles, and can be read from many threads."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows, width) for vectors, or (rows,) for one value a row."""

    @property
    def dtype(self) -> np.dtype:
        """The stored type, in native byte order."""

    @property
    def path(self) -> str | None:
        """What opens these rows again, without credentials, if anything does."""

    @property
    def overhead(self) -> int:
        """The most bytes that one thread needs, besides `out`, to read a piece or part of one.

        Up to 64 KiB of Python objects are not counted. Nothing is kept after a read.
        """

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Cut a range of rows into consecutive ranges that are cheap to read side by side."""

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        """Fill `out`, a C-contiguous array of this source's type, with a range of rows."""

    def locate(self, row: int) -> str:
        """Name the file that holds a row, without credentials, for an error message."""
