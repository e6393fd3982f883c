"""Turn row numbers into ids on the workers, each of which reads only its own ids.

Every number goes to the task that reads its id, and the id comes back to the number's place.
"""

import math
import uuid
from collections.abc import Sequence
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from distgpu.formats.source import even_pieces, row_bytes
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.per_row import in_chunks, per_row

TASK_BYTES = 128 << 20
FAN_OUT = 16
"""A task sends to at most so many others, so tasks do not grow as the square of the chunks."""


class Parcel(NamedTuple):
    """Values on their way, each with the number that it is sent by."""

    addresses: np.ndarray
    values: np.ndarray


def look_up(ids: Dataset, given: Any) -> Any:
    numbers = per_row(given, "rows")
    if numbers.dtype.kind not in "iu" or numbers.ndim not in (1, 2):
        raise ValueError(
            f"rows must be row numbers in 1 or 2 dimensions, not {numbers.dtype} of shape "
            f"{numbers.shape}."
        )
    n_rows, *rest = numbers.shape
    if not (width := math.prod(rest)) or not n_rows:
        return da.from_array(np.ma.empty(numbers.shape, ids.dtype), -1, asarray=False, name=False)
    size = row_bytes(ids.shape, np.result_type(ids.dtype, np.int64))
    asking = [range(*own) for own in even_pieces(0, n_rows, max(1, TASK_BYTES // (width * size)))]
    # A task that reads ids also holds every number that asks for one of them.
    holding = ids.runs(TASK_BYTES, size * max(1, n_rows * width // max(1, len(ids))))
    numbers, name = in_chunks(numbers, asking), f"ids-{uuid.uuid4().hex}"
    tasks: dict[Any, Any] = {}

    def layer(label: str, own: Sequence[Any]) -> list[Any]:
        keys = [(f"{label}-{name}", index) for index in range(len(own))]
        tasks.update(zip(keys, own, strict=True))
        return keys

    def chunk(array_name: str, index: int) -> tuple[Any, ...]:
        return (array_name, index, *(0 for _ in rest))

    asks = [
        (partial(_ask, run.start * width, width, len(ids)), chunk(numbers.name, index))
        for index, run in enumerate(asking)
    ]
    asked = _route(tasks, f"there-{name}", layer("ask", asks), [run.stop for run in holding])
    answers = [
        (partial(_answer, ids[run.start : run.stop], run.start), key)
        for run, key in zip(holding, asked, strict=True)
    ]
    ends = [run.stop * width for run in asking]
    answered = _route(tasks, f"back-{name}", layer("answer", answers), ends)
    for index, (run, key) in enumerate(zip(asking, answered, strict=True)):
        tasks[chunk(name, index)] = partial(_place, (len(run), *rest), run.start * width), key
    graph = HighLevelGraph.from_collections(name, tasks, [numbers])
    meta = np.ma.empty((0,) * numbers.ndim, ids.dtype)
    return da.Array(graph, name, numbers.chunks, meta=meta)


def _route(tasks: dict[Any, Any], name: str, senders: list[Any], ends: list[int]) -> list[Any]:
    """Add tasks that bring each address to its range, and return the key of each range's parcel.

    Each stage cuts the ranges into finer groups, and joins the senders into coarser ones.
    """
    if len(senders) == len(ends) == 1:
        return senders
    stages = 1
    while FAN_OUT**stages < max(len(senders), len(ends)):
        stages += 1
    groups = [(range(len(ends)), senders)]
    for stage in range(stages):
        finer, step = [], FAN_OUT ** (stages - 1 - stage)
        for targets, keys in groups:
            parts = [targets[first : first + step] for first in range(0, len(targets), step)]
            cut = partial(_cut, np.array([ends[part[-1]] for part in parts]))
            cuts = [(f"cut-{name}", stage, targets.start, index) for index in range(len(keys))]
            tasks.update((own, (cut, key)) for own, key in zip(cuts, keys, strict=True))
            for place, part in enumerate(parts):
                shares = [(f"share-{name}", *own[1:], place) for own in cuts]
                tasks.update((s, (getitem, c, place)) for s, c in zip(shares, cuts, strict=True))
                # Joined no further than they were cut, or a task would hold more than its share.
                last = stage == stages - 1
                count = 1 if last else max(-(-len(keys) // len(parts)), min(len(part), len(keys)))
                joins = [(name, stage, part.start, index) for index in range(count)]
                tasks.update((key, (_join, shares[i::count])) for i, key in enumerate(joins))
                finer.append((part, joins))
        groups = finer
    return [key for _, (key,) in groups]


def _cut(ends: np.ndarray, parcel: Parcel) -> list[Parcel]:
    places = ends.searchsorted(parcel.addresses, "right").astype(np.uint8)
    order = np.argsort(places, kind="stable")
    parts = np.split(order, np.cumsum(np.bincount(places, minlength=len(ends)))[:-1])
    return [Parcel(parcel.addresses[own], parcel.values[own]) for own in parts]


def _join(parcels: list[Parcel]) -> Parcel:
    return Parcel(*map(np.concatenate, zip(*parcels, strict=True)))


def _ask(first: int, width: int, n_ids: int, chunk: np.ndarray) -> Parcel:
    numbers, is_asked = np.ma.getdata(chunk).ravel(), ~np.ma.getmaskarray(chunk).ravel()
    places = np.flatnonzero(is_asked & (numbers != -1))
    numbers = numbers[places]
    if len(bad := np.flatnonzero((numbers < 0) | (numbers >= n_ids))):
        raise ValueError(
            f"rows has {numbers[bad[0]]:,} in row {(first + places[bad[0]]) // width:,}, and the "
            f"Dataset has {n_ids:,} rows. Give numbers of this Dataset's own rows, or -1."
        )
    return Parcel(numbers.astype(np.int64), places + first)


def _answer(ids: Dataset, first: int, asked: Parcel) -> Parcel:
    if not len(numbers := asked.addresses - first):
        return Parcel(asked.values, np.empty(0, ids.dtype))
    least = int(numbers.min())
    return Parcel(asked.values, ids[least : int(numbers.max()) + 1].read_here()[numbers - least])


def _place(shape: tuple[int, ...], first: int, answered: Parcel) -> np.ma.MaskedArray:
    dtype, places = answered.values.dtype, answered.addresses - first
    nobody: Any = None if dtype.hasobject else np.array(-1).astype(dtype)  # if the mask is dropped
    values, mask = np.full(shape, nobody, dtype), np.ones(shape, bool)
    values.ravel()[places], mask.ravel()[places] = answered.values, False
    return np.ma.MaskedArray(values, mask, fill_value=nobody)
