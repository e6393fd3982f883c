"""The rows that an index was given: where they are, and how to tell that they have not changed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.formats.location import Location
from distgpu.index.contents import SourceError
from distgpu.runtime.block import Block
from distgpu.runtime.dataset import Dataset, reopen
from distgpu.runtime.inputs import Home, Input, as_input
from distgpu.runtime.residence import room_beside

RUN_VALUES = 1 << 20
"""Rows are hashed in runs of about so many values, so that a search need check only some."""
_CURE = "Pass source=, with the rows of each add as they were."


class Source(NamedTuple):
    """The rows of one `add`."""

    length: int
    digests: np.ndarray
    whereabouts: tuple[Any, int] | None
    rows: Input | None = None
    """The rows themselves, while this process has them."""

    @classmethod
    def of(cls, rows: Input, digests: np.ndarray) -> "Source":
        return cls(rows.shape[0], digests, whereabouts_of(rows), rows._replace(name="source"))

    def opened(self) -> Input:
        if self.rows:
            return self.rows
        if not self.whereabouts:
            raise SourceError(f"This index's rows came from memory, and were not kept. {_CURE}")
        try:
            return as_input(reopen(*self.whereabouts, self.length), "source")
        except (OSError, ValueError) as error:
            raise SourceError(f"This index's rows cannot be read: {error} {_CURE}") from None

    def require_unchanged(self, runs: np.ndarray, digests: np.ndarray) -> None:
        """`digests` are new ones, of which only those of `runs` count."""
        if len(differing := runs[digests[runs] != self.digests[runs]]):
            rows = self.opened()
            step, place = run_rows(rows.shape[1]), rows.origin().dataset
            first = int(differing[0]) * step
            raise SourceError(
                f"The source rows{f' in {place.locate(first)}' if place else ''} have changed "
                f"since they were added, in value or type, among rows {first:,} to "
                f"{min(first + step, self.length) - 1:,}. {_CURE} Or build the index again."
            )


def whereabouts_of(rows: Input) -> tuple[Any, int] | None:
    return rows.data.whereabouts() if isinstance(rows.data, Dataset) else None


def without_rows(sources: Sequence[Source]) -> tuple[Source, ...]:
    return tuple(source._replace(rows=None) for source in sources)


def within_memory(sources: Sequence[Source]) -> tuple[Source, ...]:
    """Let go of arrays once they take more memory than is left, since batch may follow batch."""
    owners = [_owner(source.rows) for source in sources]
    held = list({id(own): own for own in owners if own is not None}.values())
    if len(held) < 2 or sum(own.nbytes for own in held) <= room_beside(held[-1]):
        return tuple(sources)
    pairs = zip(sources, owners, strict=True)
    return tuple(source if own is None else source._replace(rows=None) for source, own in pairs)


def _owner(rows: Input | None) -> Array | None:
    """The array whose memory these rows keep in use."""
    if rows is None or rows.home is Home.LAZY:
        return None
    owner = rows.data.base if isinstance(rows.data.base, type(rows.data)) else rows.data
    return None if isinstance(owner, np.memmap) else owner


def require_spared(out: Location, places: Sequence[tuple[Any, int] | None]) -> None:
    """Refuse to write over the rows at these whereabouts, which codes cannot give back."""
    for recipe, _ in filter(None, places):
        if isinstance(recipe, dict) and "select" in recipe:
            require_spared(out, [recipe["select"][0][:2]])
            continue
        paths = recipe["path"] if isinstance(recipe, dict) else recipe
        for path in map(Location.of, [paths] if isinstance(paths, str) else paths):
            if out.holds(path):
                raise ValueError(
                    f"Writing {out} would replace this index's source rows in {path}, of which it "
                    "keeps only codes. Give another path."
                )


def opened(sources: Sequence[Source], given: Sequence[Input] | None, width: int) -> list[Source]:
    """The sources with their rows: as recorded, as given for each, or cut from one input."""
    counts = [source.length for source in sources]
    if given is None:
        given = [source.opened() for source in sources]
    elif len(given) == 1 < len(counts) and given[0].shape[0] == sum(counts):
        whole, ends = given[0], np.cumsum(counts).tolist()
        given = [
            whole._replace(data=whole.data[end - n : end])
            for end, n in zip(ends, counts, strict=True)
        ]
    shapes, wanted = [rows.shape for rows in given], [(count, width) for count in counts]
    if shapes != wanted:
        raise SourceError(
            f"source has the shapes {shapes}, and the index was given {wanted}. {_CURE}"
        )
    return [source._replace(rows=rows) for source, rows in zip(sources, given, strict=True)]


def run_rows(width: int) -> int:
    return 1 << (RUN_VALUES // width).bit_length() - 1


def no_digests(n_rows: int, width: int) -> np.ndarray:
    return np.zeros(-(-n_rows // run_rows(width)), np.uint64)


def add_digests(block: Block, totals: np.ndarray) -> None:
    """Add a block's part to the digests of its runs."""
    width = block.values.shape[1]
    own = block.backend.digest_runs(block.values, block.start * width, run_rows(width) * width)
    totals[block.start // run_rows(width) :][: len(own)] += own
