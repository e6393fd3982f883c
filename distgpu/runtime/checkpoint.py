"""Snapshots in storage, each job's under a name that only the same data and parameters give."""

import hashlib
import json
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.formats.location import Location, Place
from distgpu.formats.saved import (
    ResultWriter,
    SavedResult,
    check_target,
    read_result,
    remove_result,
    remove_results,
    write_result,
)
from distgpu.runtime.block import Block
from distgpu.runtime.columns import RowFunction
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.inputs import BadRowError
from distgpu.runtime.job import Job
from distgpu.runtime.snapshots import SHELVES, Snapshot, keeping_seconds
from distgpu.version import __version__

KIND = "checkpoint"
PLACES = 4
READS = 3
"""Another run of the same job may replace a snapshot while it is being read."""


class Checkpoint:
    """A folder for the snapshots of any number of jobs. A fault in it never ends one."""

    def __init__(self, folder: Place, job: Job, parameters: Mapping[str, Any]) -> None:
        if not isinstance(folder, str | os.PathLike | Location) or folder == "":
            raise ValueError(f"checkpoint must be a folder's path or URL, not {folder!r}.")
        self._folder = Location.of(folder)
        types = [
            None if source is None else source.dtype.name for source in (job.rows, job.weights)
        ]
        self._job = _hash([__version__, job.rows.shape, types, job.metric.name, dict(parameters)])
        try:
            # This removes nothing, but it has to write in order to try.
            remove_result(self._folder / self._job[:32])
        except OSError as error:
            raise ValueError(f"Cannot write a checkpoint in {self._folder}: {error}") from None

    def read(self, digest: Any) -> Snapshot:
        for _ in range(READS):
            try:
                return _read(self._place(digest))
            except FileNotFoundError:
                return {}
            except (OSError, ValueError, LookupError, TypeError) as error:
                fault = str(error)
        self.warn_damaged(fault)
        return {}

    def write(self, digest: Any, snapshot: Snapshot) -> None:
        try:
            with self.writing(digest, snapshot):
                pass
        except (OSError, ValueError) as error:
            self.warn_unwritten(str(error))

    @contextmanager
    def writing(self, digest: Any, snapshot: Snapshot) -> Iterator[ResultWriter]:
        """Store a snapshot as it is when the block ends, with the shelves that the block adds."""
        place, values = self._place(digest), dict[str, Any]()
        with write_result(place, KIND, {}, values) as writer:
            yield writer
            numbers = {
                loop: {field: value for field, value in fields.items() if not np.ndim(value)}
                for loop, fields in snapshot.items()
            }
            values |= {"loops": numbers, "hash": _hash(snapshot)}
            for loop, fields in snapshot.items():
                for field in fields.keys() - numbers[loop].keys():
                    writer.put(f"{loop}_{field}", fields[field])

    @staticmethod
    def shelves_in(saved: SavedResult) -> dict[str, Dataset]:
        """A snapshot's shelves, left in storage so that each worker reads its own rows."""
        parts = ((name, *name.partition("_")) for name in saved.names)
        return {n: Dataset(saved.source(name)) for name, loop, _, n in parts if loop == SHELVES}

    def warn_damaged(self, fault: str) -> None:
        message = f"Starting again, since the checkpoint in {self._folder} is damaged: {fault}"
        warnings.warn(message, stacklevel=1)

    def warn_unwritten(self, fault: str) -> None:
        warnings.warn(f"Going on without a new checkpoint: {fault}", stacklevel=1)

    def read_results(self, origin: Sequence[int]) -> list[np.ndarray]:
        """The kept results of some rows, if any. `origin` is their range and some digests."""
        arrays = self.read(origin).get("results", {})
        return [arrays[str(number)] for number in range(len(arrays))]

    def write_results(self, origin: Sequence[int], arrays: Sequence[Array]) -> None:
        self.write(origin, {"results": {str(n): to_host(array) for n, array in enumerate(arrays)}})

    def remembering(
        self, function: RowFunction, share: float, block: Block, model: Array
    ) -> Sequence[Array]:
        """`function(block, model)`, stored for next time if that takes at most `share` of it."""
        backend = block.backend
        digests = (backend.digest(values, 0) for values in (block.rows.values, model))
        origin = block.start, len(block), *digests
        if kept := self.read_results(origin):
            return list(map(backend.asarray, kept))
        started, arrays = time.monotonic(), function(block, model)
        backend.settle()
        if (time.monotonic() - started) * share >= keeping_seconds(sum(a.nbytes for a in arrays)):
            self.write_results(origin, arrays)
        return arrays

    def _place(self, digest: Any) -> Location:
        """Where a snapshot goes. There are spares, as a damaged one may not be replaceable."""
        for number in range(PLACES):
            place = self._folder / _hash([self._job, digest, number])[:32]
            with suppress(ValueError):
                check_target(place)
                break
        return place


@contextmanager
def folder_beside(target: Location, suffix: str = "batches") -> Iterator[Location]:
    """A temporary checkpoint folder, for a job whose results must wait somewhere to be saved.

    It outlives a failure, so that the next run resumes. After a bad row it is removed, since
    the mended rows could not use it.
    """
    path, joint, outer = target.parts
    folder = Location(f"{path}.{suffix}{joint}{outer}", target.options)
    try:
        yield folder
    except BadRowError:
        remove_results(folder)
        raise
    except BaseException:
        if folder.is_local:
            with suppress(OSError):
                Path(folder.url).rmdir()  # only if nothing was kept
        raise
    remove_results(folder)


def _read(place: Location) -> Snapshot:
    saved = read_result(place)
    snapshot = saved.values["loops"]
    for name in saved.names:
        loop, _, field = name.partition("_")
        if loop != SHELVES:
            snapshot[loop][field] = saved.array(name)
    if _hash(snapshot) != saved.values["hash"]:
        raise ValueError("its values are not those that were written")
    shelves = Checkpoint.shelves_in(saved)
    return snapshot | {SHELVES: shelves} if shelves else snapshot


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(array: Any) -> Any:
    if not array.ndim:
        return array.item()
    return (
        array.shape,
        array.dtype.name,
        hashlib.sha256(np.ascontiguousarray(to_host(array)).data).hexdigest(),
    )
