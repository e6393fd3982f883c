"""A round of NN-descent: the neighbours of each row, forward and reverse, meet one another.

The samples are fixed when the round starts, and merging is the same in any order. So the lists
after it do not depend on how its joins were dealt out.
"""

from collections.abc import Iterator

import numpy as np

from distgpu.backend.lists import MEMBERS, Standing
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.neighbors.book import ROW_COPIES, SKETCH_BYTES, Book
from distgpu.neighbors.lists import pair_costs, with_few_members
from distgpu.runtime.chance import hashed
from distgpu.runtime.shelves import Shelf

SAMPLED = MEMBERS // 2
"""So many members are a row's own neighbours, and as many have the row as theirs."""
ENTRY_BYTES, MEMBER_BYTES = 96, 48
"""What sampling takes for each entry of a list, and a join for each of its members."""
ID_BITS, NEW_BIT = 40, 62
"""A reverse neighbour's key: whether it is new, a random rank, and 1 more than its id."""
ROUND = 2
"""The purpose of a random number."""


def joining_bytes(width: int, size: int, length: int) -> int:
    """What a row takes while it is a member of some joins."""
    return (ROW_COPIES - 1) * width * size + SKETCH_BYTES + 24 * length


def descend(book: Book, homes: Shelf, number: int) -> None:
    """`homes` has the rows by cell. Joins are made in that order, since near ones share members."""
    shelves, salt = book.shelves, book.random(ROUND, number).integers(1 << 63, dtype=np.uint64)
    forward, reverse = shelves.new((SAMPLED,), np.int64), shelves.new((SAMPLED,), np.uint64)
    reverse.array[...] = 0
    for own in shelves.batches(ENTRY_BYTES * book.length):
        _sample(book, own, forward, reverse, salt)

    n_rows, size = book.table.n_rows, book.table.precision.dtype.itemsize
    most = shelves.room // 3 // joining_bytes(book.table.width, size, book.length)
    is_whole = shelves.holds_all(book.rows, book.costs) and n_rows <= most
    idle = book.backend.xp.empty(0, np.int64), book.backend.xp.empty((0, MEMBERS), np.int32)
    for own in shelves.batches(4 * MEMBER_BYTES * MEMBERS):
        members = _members(book, *shelves.take(homes.read(own), forward, reverse))
        groups = (
            [(range(n_rows), members.astype(np.int32))]
            if is_whole
            else with_few_members(book.backend.xp, members, most)
        )
        for ids, places in shelves.in_step(groups, idle):
            _join(book, ids, places)


def _sample(book: Book, own: range, forward: Shelf, reverse: Shelf, salt: np.uint64) -> None:
    """Choose these rows' forward samples, mark those as old, and fill the reverse ones."""
    xp, entries = book.backend.xp, book.entries.read(own)
    rows = xp.arange(own.start, own.stop)[:, None]
    is_chosen = _choose(xp, entries, hashed(rows.astype(np.uint64), salt))
    chosen = entries[is_chosen].reshape(-1, SAMPLED)
    forward.write(own, chosen)
    book.entries.write(own, xp.where(is_chosen, entries & -2, entries))

    # Each goes to a random slot of its neighbour's, where the highest key stays.
    rows, entries = rows.astype(np.uint64), chosen.view(np.uint64)
    random = hashed(entries >> 1, hashed(rows, salt))
    keys = (entries & 1) << NEW_BIT | random >> (64 + ID_BITS - NEW_BIT) << ID_BITS | rows + 1
    targets = (chosen >> 1).ravel()
    for arrived, own_keys in book.shelves.exchange(reverse, targets, keys.ravel()):
        with book.shelves.editing(arrived, reverse) as (places, (slots,)):
            columns = (own_keys >> ID_BITS).view(np.int64) % SAMPLED
            xp.maximum.at(slots.reshape(-1), places * SAMPLED + columns, own_keys)


def _choose(xp: Array, entries: Array, random: Array) -> Array:
    """The nearest new entries, and then old ones from a random one on."""
    is_new = (entries & 1).astype(np.int16)
    new_so_far = is_new.cumsum(axis=1, dtype=np.int16)
    old_so_far = xp.arange(entries.shape[1], dtype=np.int16) - new_so_far
    new, turn = new_so_far[:, -1:], (random >> 50).astype(np.int16)
    old_ranks = new + (old_so_far + turn) % xp.maximum(entries.shape[1] - new, 1)
    return xp.where(is_new, new_so_far - 1, old_ranks) < SAMPLED


def _members(book: Book, forward: Array, reverse: Array) -> Array:
    """The members of each join that has a new one. -1 is nobody."""
    xp, reverse = book.backend.xp, reverse.view(np.int64)
    has_new = ((forward & 1) | reverse >> NEW_BIT).any(axis=1)
    return xp.concatenate([forward >> 1, (reverse & (1 << ID_BITS) - 1) - 1], axis=1)[has_new]


def _join(book: Book, rows: range | Array, members: Array) -> None:
    """Measure the promising pairs of each join, and offer them. `members` index `rows`."""
    backend, xp, metric = book.backend, book.backend.xp, book.metric
    values, costs, entries = book.shelves.take(rows, book.rows, book.costs, book.entries)
    ids = xp.arange(len(rows)) if isinstance(rows, range) else rows

    def proposals() -> Iterator[tuple[Array, Neighbours]]:
        names = np.int32 if book.table.n_rows <= 1 << 31 else np.int64
        standing = Standing(ids.astype(names), (entries >> 1).astype(names), costs[:, -1].copy())
        joined = backend.prepare(values, metric, book.table.precision)
        for pairs in backend.local_join(joined, standing, members, metric, book.shelves.room // 3):
            if len(pairs):
                pairs = xp.unique(pairs)
                own, others = pairs >> 32, pairs & 0xFFFFFFFF
                measured = pair_costs(backend, metric, joined, own, joined, others)
                yield ids[own], Neighbours(measured[:, None], ids[others][:, None])

    idle = ids[:0], Neighbours.empty(xp, 0, 1, costs.dtype)
    for own, offers in book.shelves.in_step(proposals() if len(members) else (), idle):
        book.offer(own, offers)
