"""Find a graph's connected components. All the workers call it together."""

from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.runtime.spread import Spread
from distgpu.spectral.affinity import Affinity


class Components(NamedTuple):
    total: int
    groups: Array
    """For each row, its component's rank by falling size. Those past the last share that one."""


def find_components(rows: Spread, affinity: Affinity, most_groups: int) -> Components:
    """Each row points to a lower one of its component. Linked trees hook together, and flatten."""
    xp, own = rows.backend.xp, rows.numbers()
    firsts, total = own, rows.total
    while total > 1:
        lowest = affinity.least_label(firsts.view(np.uint64))
        hooked = firsts.copy()
        hooking = xp.flatnonzero(lowest.view(np.int64) < firsts)
        for places, labels in rows.send(firsts[hooking], lowest[hooking]):
            xp.minimum.at(hooked.view(np.uint64), places, labels)
        before, total = total, rows.count(hooked == own)
        if total == before:
            break
        while rows.any((firsts := rows.look_up(hooked, hooked)) != hooked):
            hooked = firsts
    return Components(total, _ranked(rows, firsts, min(total, most_groups) - 1))


def _ranked(rows: Spread, firsts: Array, last: int) -> Array:
    xp = rows.backend.xp
    ranks = xp.full(len(firsts), last, np.int32)
    if not last:
        return ranks
    sizes = xp.zeros(len(firsts), np.uint64)
    for (places,) in rows.send(firsts):
        xp.add.at(sizes, places, 1)

    def largest(*parts: np.ndarray) -> np.ndarray:
        both = np.concatenate(parts)
        return both[np.argsort(-both[:, 1], kind="stable")[:last]]

    own = xp.flatnonzero(sizes)
    found = to_host(xp.stack([own + rows.own.start, sizes[own].view(np.int64)], axis=1))
    chosen = rows.peers.fold(lambda: largest(found), largest)[:, 0] - rows.own.start
    (mine,) = np.nonzero((chosen >= 0) & (chosen < len(firsts)))
    ranks[xp.asarray(chosen[mine])] = xp.asarray(mine, np.int32)
    return rows.look_up(firsts, ranks)
