"""The links of all levels, on shelves that are spread as the rows are."""

from typing import NamedTuple

import numpy as np

from distgpu.backend.links import Links
from distgpu.backend.protocol import Array, Backend
from distgpu.runtime.shelves import Shelf
from distgpu.runtime.subset import CHOOSING_BYTES
from distgpu.runtime.table import Table

FOLD = 8
"""The upper levels have one list for twelve rows at most. Each lies across so many rows of its
array, which makes that as long as the others, to be spread and stored as they are."""


class Summit(NamedTuple):
    """Where searches start."""

    entry: int = 0
    top: int = 0


def row_types(degree: int) -> dict[str, np.dtype]:
    """What is stored for each row."""
    return {
        "links": np.dtype((np.int32, (degree,))),
        "upper_links": np.dtype((np.int32, (-(-degree // FOLD),))),
        "levels": np.dtype(np.int8),
    }


class Layers(NamedTuple):
    links: Shelf
    upper: Shelf
    levels: Shelf
    """Each row's highest."""
    places: Shelf
    """The number of each row's first list in `upper`."""

    @classmethod
    def blank(cls, table: Table, degree: int) -> "Layers":
        types = *row_types(degree).values(), np.dtype(np.int32)
        layers = cls(*(table.shelves.new(dtype.shape, dtype.base) for dtype in types))
        layers.upper.array[...], layers.levels.array[...] = -1, 0
        return layers

    def find_places(self, table: Table) -> None:
        """Fill `places` from `levels`. All the workers call it together."""
        batches = list(filter(None, table.shelves.batches(CHOOSING_BYTES)))
        counts = table.peers.share(sum(int(self.levels.read(own).sum()) for own in batches))
        filled = sum(counts[: table.peers.rank])
        for own in batches:
            self.places.write(own, places_of(levels := self.levels.read(own)) + filled)
            filled += int(levels.sum())

    def cells_of(self, backend: Backend, places: Array, level: int) -> Array:
        """The rows of `upper` that hold the lists on one level of the rows with these places."""
        first = (places.astype(np.int64) + (level - 1)) * FOLD
        return (first[:, None] + backend.xp.arange(FOLD)).ravel()

    def as_links(self, summit: Summit) -> Links:
        """As a kernel reads them, if one device has them all."""
        return Links(self.links.array, unfolded(self.upper.array), self.places.array, *summit)


def places_of(levels: Array) -> Array:
    return levels.cumsum(dtype=np.int32) - levels


def unfolded(upper: Array) -> Array:
    return upper[: len(upper) // FOLD * FOLD].reshape(len(upper) // FOLD, FOLD * upper.shape[1])
