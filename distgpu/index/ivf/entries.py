"""The entries of an index's lists, wherever they are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from distgpu.backend.protocol import Array, Backend
from distgpu.runtime.inputs import Home, Input, as_input

ENTRY_NAMES = ("codes", "ids", "rows")


@dataclass(frozen=True, eq=False)
class Entries:
    """One or more runs, end to end. A run is sorted by list, and a list by row."""

    codes: Any
    ids: Any
    rows: Any
    """The same object as `ids`, if no ids were given."""
    sizes: np.ndarray
    """`sizes[run, list]` counts entries."""
    resident: dict[Backend, Any] = field(default_factory=dict)
    """What searches keep of them on this process's devices."""

    @property
    def count(self) -> int:
        return len(self.ids)

    @property
    def arrays(self) -> dict[str, Any]:
        own = {} if self.rows is self.ids else {"rows": self.rows}
        return {"codes": self.codes, "ids": self.ids, **own}

    @classmethod
    def of(cls, arrays: Sequence[Any], sizes: np.ndarray) -> "Entries":
        """From the codes, the ids, and the rows if those differ from the ids."""
        return cls(arrays[0], arrays[1], arrays[-1], sizes)

    @cached_property
    def inputs(self) -> list[Input]:
        return [as_input(a, f"the index's {name}", a.ndim) for name, a in self.arrays.items()]

    @property
    def home(self) -> Home:
        return self.inputs[1].home

    @property
    def nbytes(self) -> int:
        return sum(int(np.prod(a.shape)) * a.dtype.itemsize for a in self.arrays.values())

    def edges(self) -> Iterator[np.ndarray]:
        return run_edges(self.sizes)

    def on(self, backend: Backend) -> "Entries":
        return Entries.of([given.on(backend) for given in self.inputs], self.sizes)

    def portable(self) -> "Entries":
        return Entries.of([given.for_pickle() for given in self.inputs], self.sizes)


def run_edges(sizes: np.ndarray) -> Iterator[np.ndarray]:
    """For each run, where each list starts and where the last one ends."""
    first = 0
    for own in sizes:
        yield (edges := np.append(0, own.cumsum()) + first)
        first = edges[-1]


def total_sizes(parts: Sequence[Entries], n_labels: int) -> np.ndarray:
    return sum((part.sizes.sum(axis=0) for part in parts), np.zeros(n_labels, np.int64))


def merged_runs(backend: Backend, parts: Sequence[Entries]) -> Entries:
    """All the entries of these parts, as one run on a device."""
    xp, parts = backend.xp, [part.on(backend) for part in parts]
    sizes = np.concatenate([part.sizes for part in parts])
    if len(sizes) == 1:
        return parts[0]
    # Where each run's part of a list is to start, less where it starts now.
    by_list, by_run = (order.cumsum() - order for order in (sizes.T.ravel(), sizes.ravel()))
    shifts = by_list.reshape(sizes.T.shape).T.ravel() - by_run
    places = backend.asarray(np.repeat(shifts, sizes.ravel())) + xp.arange(sizes.sum())
    has_rows = any(part.rows is not part.ids for part in parts)

    def merged(arrays: Sequence[Array]) -> Array:
        out, start = xp.empty((len(places), *arrays[0].shape[1:]), code_type(arrays)), 0
        for array in arrays:
            out[places[start : start + len(array)]] = array
            start += len(array)
        return out

    arrays = [merged([getattr(p, name) for p in parts]) for name in ENTRY_NAMES[: 2 + has_rows]]
    return Entries.of(arrays, sizes.sum(axis=0, keepdims=True))


def code_type(arrays: Sequence[Any]) -> np.dtype:
    """Whole rows keep their type, unless they were added in several."""
    types = {array.dtype for array in arrays}
    return types.pop() if len(types) == 1 else np.result_type(np.float32, *types)
