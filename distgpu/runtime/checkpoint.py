"""Snapshots in storage, each job's under a name that only the same data and parameters give."""

import hashlib
import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from distgpu.formats.location import Location
from distgpu.formats.saved import check_target, read_result, write_result
from distgpu.runtime.job import Job
from distgpu.runtime.snapshots import Snapshot
from distgpu.version import __version__

KIND = "checkpoint"


class Checkpoint:
    """A folder for the snapshots of any number of jobs. A fault in it never ends one."""

    def __init__(
        self, folder: str | os.PathLike[str] | Location, job: Job, parameters: Mapping[str, Any]
    ) -> None:
        if not isinstance(folder, str | os.PathLike | Location) or folder == "":
            raise ValueError(f"checkpoint must be a folder's path or URL, not {folder!r}.")
        self._folder = folder if isinstance(folder, Location) else Location.of(folder)
        types = [
            None if source is None else source.dtype.name for source in (job.rows, job.weights)
        ]
        self._job = _hash([__version__, job.rows.shape, types, job.metric.name, dict(parameters)])
        check_target(self._place(0).url, storage_options=self._folder.options)

    def read(self, digest: int) -> Snapshot:
        place = self._place(digest)
        try:
            saved = read_result(place.url, storage_options=place.options)
            snapshot = saved.values["loops"]
            for name in saved.names:
                loop, _, field = name.partition("_")
                snapshot[loop][field] = saved.array(name)
            if _hash(snapshot) != saved.values["hash"]:
                raise ValueError("its values are not those that were written")
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError) as error:
            warnings.warn(f"Starting again, since {place} is damaged: {error}", stacklevel=1)
            return {}
        return snapshot

    def write(self, digest: int, snapshot: Snapshot) -> None:
        place = self._place(digest)
        numbers = {
            loop: {field: value for field, value in fields.items() if not np.ndim(value)}
            for loop, fields in snapshot.items()
        }
        values = {"loops": numbers, "hash": _hash(snapshot)}
        try:
            with write_result(place.url, KIND, {}, values, storage_options=place.options) as writer:
                for loop, fields in snapshot.items():
                    for field in fields.keys() - numbers[loop].keys():
                        writer.put(f"{loop}_{field}", fields[field])
        except (OSError, ValueError) as error:
            warnings.warn(f"Going on without a new checkpoint: {error}", stacklevel=1)

    def _place(self, digest: int) -> Location:
        return self._folder / _hash([self._job, digest])[:32]


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(array: Any) -> Any:
    if not array.ndim:
        return array.item()
    return (
        array.shape,
        array.dtype.name,
        hashlib.sha256(np.ascontiguousarray(array).data).hexdigest(),
    )
