"""Build a graph index, or link new rows into one. All the workers run it together.

On each level, the members find their nearest ones, link to some of those, and promote a few of
themselves to the next level. Copies of a row are left out until the end.
"""

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.index.graph.candidates import Candidates
from distgpu.index.graph.copies import Copies
from distgpu.index.graph.layers import FOLD, Layers, Summit
from distgpu.index.graph.linking import Linker, joined
from distgpu.index.graph.promotion import promote
from distgpu.index.graph.space import ENTRY_BYTES, Space
from distgpu.index.graph.walking import Walker
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shelves import Shelf
from distgpu.runtime.subset import CHOOSING_BYTES, Subset

FIRST_THINNING, THINNING = 16, 4
"""Level 1 has one in so many rows, and each later level one in so many of the last. With small
steps, there is a level on which each cluster is down to a few rows and has links to many others."""
LONG_SHARE = 4
"""One in so many of an upper row's links on level 0 are from its highest level."""
INSERTING_BEAM = 2
"""A new row looks for old ones with a beam of so many times its candidates."""


def build(space: Space, layers: Layers, seed: int, n_old: int, summit: Summit) -> Summit:
    """Extend `layers`, which with `summit` are those of the first `n_old` rows, to all."""
    copies = Copies(space)
    _link_base(space, layers, copies, seed, n_old, summit)
    report(Advanced("upper levels"))
    summit = _store_upper(space, layers, _link_upper(space, layers.levels, seed))
    copies.attach(layers.links)
    return summit


def _link_base(
    space: Space, layers: Layers, copies: Copies, seed: int, n_old: int, summit: Summit
) -> None:
    """Link the new rows on level 0, and put some of them on level 1."""

    def is_new(own: range) -> Array:
        return copies.is_original(own) & (space.xp.arange(own.start, own.stop) >= n_old)

    candidates = Candidates(space, Subset(space.table, space.rows, is_new), seed, is_resumable=True)
    if n_old:
        _meet_old_rows(space, walker_for(space, layers, summit), candidates, copies)
    report(Advanced("linking"))
    linker = Linker(space, candidates, n_old)
    for _, rows, near in candidates.batches():
        layers.links.write(rows, linker.links_of(rows, near))
    linker.relink_old(layers.links)

    for own in space.shelves.batches(CHOOSING_BYTES):
        layers.levels.write(own, layers.levels.read(own).clip(0, 1))
    wanted = (space.table.n_rows - copies.count) // FIRST_THINNING
    missing = wanted - _on_level(space, layers.levels, 1).count
    promote(space, candidates, layers.levels, 1, missing, n_old)


def walker_for(space: Space, layers: Layers, summit: Summit) -> Walker:
    table, whole = space.table, space.whole() if space.shelves.holds_all(*layers) else None
    fixed = table.backend, table.peers, space.metric, table.precision, space.rows
    return Walker(*fixed, layers, summit, whole, space.shelves.room // 2)


def _meet_old_rows(space: Space, walker: Walker, candidates: Candidates, copies: Copies) -> None:
    new, width = candidates.subset, INSERTING_BEAM * candidates.book.length
    for members in walker.batches(new.count, width):
        (queries,) = new.shelves.take(members, new.rows)
        found = walker.walk(queries, width, width)
        numbers = space.xp.arange(members.start, members.stop)
        is_own = (numbers >= new.shelves.own.start) & (numbers < new.shelves.own.stop)
        costs, rows = found.take(is_own)
        (originals,) = space.shelves.take(rows.clip(0).ravel(), copies.originals)
        rows = space.xp.where(originals.reshape(rows.shape) == rows, rows, -1)
        candidates.book.offer(numbers[is_own], Neighbours(costs, rows))
        report(Advanced("meeting the earlier rows", members.stop, new.count))


def _on_level(space: Space, levels: Shelf, level: int) -> Subset:
    return Subset(space.table, space.rows, lambda own: levels.read(own) >= level)


def _link_upper(space: Space, levels: Shelf, seed: int) -> list[tuple[Subset, Shelf]]:
    """Each level's members and their links, from level 1 to one whose rows can all be linked."""
    linked: list[tuple[Subset, Shelf]] = []
    while (members := _on_level(space, levels, len(linked) + 1)).count:
        candidates = Candidates(space, members, seed, is_resumable=False)
        linker, links = Linker(space, candidates), members.shelves.new((space.degree,), np.int32)
        for own, rows, near in candidates.batches():
            links.write(own, linker.links_of(rows, near))
        linked.append((members, links))
        if members.count > space.degree:
            promote(space, candidates, levels, len(linked) + 1, members.count // THINNING)
        del candidates, linker
    return linked


def _store_upper(space: Space, layers: Layers, linked: list[tuple[Subset, Shelf]]) -> Summit:
    """Write the upper levels. Some of their links go on level 0, to lead out of a cluster."""
    xp, long, folded = space.xp, space.degree // LONG_SHARE, layers.upper.array.shape[1]
    layers.upper.array[...] = -1
    layers.find_places(space.table)
    for level, (members, links) in enumerate(linked, 1):
        for own in members.shelves.batches(2 * ENTRY_BYTES * FOLD * folded):
            rows = members.numbers.read(own)
            lists = xp.full((len(own), FOLD * folded), -1, np.int32)
            lists[:, : space.degree] = links.read(own)
            cells = layers.cells_of(space.backend, layers.places.read(rows), level)
            space.shelves.put(cells, (layers.upper, lists.reshape(-1, folded)))

            is_highest = layers.levels.read(rows) == level
            near, far = layers.links.read(rows := rows[is_highest]), lists[is_highest, :long]
            layers.links.write(rows, joined(space, near[:, :-long], far, near[:, -long:]))
    if not linked:
        return Summit()
    top = linked[-1][0]
    return Summit(int(top.shelves.take(range(1), top.numbers)[0][0]), len(linked))
