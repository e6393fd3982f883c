"""The rows that an index was given: where they are, and how to tell that they have not changed."""

from collections.abc import Sequence
from operator import add
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array
from distgpu.formats.location import Location
from distgpu.index.contents import SourceError
from distgpu.runtime.block import Block
from distgpu.runtime.dataset import Dataset, reopen
from distgpu.runtime.inputs import Home, Input, as_input, load
from distgpu.runtime.job import Job, Work
from distgpu.runtime.jobs import run
from distgpu.runtime.residence import room_beside
from distgpu.runtime.table import Table

RUN_VALUES = 1 << 20
"""Rows are hashed in runs of about so many values, so that a search need check only some."""
PAIR_BYTES = 64
_CURE = "Pass source=, with the rows of each add as they were."


class Source(NamedTuple):
    """The rows of one `add`."""

    length: int
    digests: np.ndarray
    whereabouts: tuple[Any, int] | None
    rows: Input | None = None
    """While this process has them."""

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


def whereabouts_of(rows: Input) -> tuple[Any, int] | None:
    return rows.data.whereabouts() if isinstance(rows.data, Dataset) else None


def bare(sources: Sequence[Source]) -> tuple[Source, ...]:
    return tuple(source._replace(rows=None) for source in sources)


def in_room(sources: Sequence[Source]) -> tuple[Source, ...]:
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
    """Codes cannot give back the rows that were at these whereabouts."""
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
    """One input may stand for the rows of all the adds, end to end."""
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


def digests_of(block: Block, totals: np.ndarray) -> None:
    """Add a block's part to the digests of its runs."""
    width = block.values.shape[1]
    own = block.backend.digest_runs(block.values, block.start * width, run_rows(width) * width)
    totals[block.start // run_rows(width) :][: len(own)] += own


def measure(
    source: Source, queries: Array, asking: Array, rows: Array, metric: Metric, precision: Precision
) -> np.ndarray:
    """The distance from query `asking[i]` to row `rows[i]`. The rows rise."""
    assert source.rows is not None
    arrays = (queries, asking, rows)
    work = Work(
        1, (), 3 * queries.nbytes + PAIR_BYTES * len(rows), method="within room", row_copies=1
    )
    arguments = arrays if source.rows.home is Home.DEVICE else tuple(map(to_host, arrays))
    distances, runs, digests = run(Job(source.rows, metric, precision, work), _measure, *arguments)[
        0
    ]
    if len(differing := runs[digests[runs] != source.digests[runs]]):
        step, place = run_rows(source.rows.shape[1]), source.rows.origin().dataset
        first = int(differing[0]) * step
        raise SourceError(
            f"The source rows{f' in {place.locate(first)}' if place else ''} have changed since "
            f"they were added, in value or type, among rows {first:,} to "
            f"{min(first + step, source.length) - 1:,}. {_CURE} Or build the index again."
        )
    return distances


def unchanged(source: Source, metric: Metric, precision: Precision) -> Input:
    """Its rows, once all of them have been checked."""
    assert source.rows is not None
    width = source.rows.shape[1]
    firsts, query = (
        np.arange(0, source.length, run_rows(width)),
        np.ones((1, width), precision.dtype),
    )
    measure(source, query, np.zeros_like(firsts), firsts, metric, precision)
    return source.rows


def _measure(table: Table, queries: Array, asking: Array, rows: Array) -> tuple[Any, None]:
    """It reads only the runs that have these rows, and hashes those."""
    backend, step, digests = (
        table.backend,
        run_rows(table.width),
        no_digests(table.n_rows, table.width),
    )
    asking, rows, xp = backend.asarray(asking), backend.asarray(rows), backend.xp
    prepared = backend.prepare(load(queries, backend), table.metric, table.precision)
    runs = np.flatnonzero(
        np.diff(to_host(xp.searchsorted(rows, xp.arange(len(digests) + 1) * step)))
    )
    joined = np.split(runs, np.flatnonzero(np.diff(runs) > 1) + 1)
    spans = [(int(own[0]) * step, int(own[-1] + 1) * step) for own in joined]

    def distances_in(piece: Block) -> list[np.ndarray]:
        digests_of(piece, digests)
        ends = xp.searchsorted(rows, xp.asarray([piece.start, piece.start + len(piece)]))
        own = slice(*to_host(ends).tolist())
        if own.start == own.stop:
            return []
        places = rows[own] - piece.start
        return [
            to_host(backend.pair_distances(prepared, piece.rows, places, table.metric, asking[own]))
        ]

    def own_parts() -> list[np.ndarray]:
        return [
            part for piece in table.pieces(spans, table.n_rows) for part in piece.run(distances_in)
        ]

    distances = np.concatenate(table.peers.fold(own_parts, add))
    return (distances, runs, table.peers.fold(lambda: digests, add)), None
