"""Saved results: one Zarr group of plain arrays, with parameters and values as JSON."""

import math
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import zarr
from numpy.typing import DTypeLike

from distgpu.formats import staging
from distgpu.formats.location import Location
from distgpu.formats.manifest import METADATA, Manifest
from distgpu.formats.source import Source
from distgpu.formats.zarr_source import NUMERIC_KINDS, open_array, rows_of

CHUNK_BYTES = 4 << 20


class ResultWriter:
    """Adds arrays to a result that nobody can see yet."""

    def __init__(self, stage: Location) -> None:
        self._stage = stage
        self._arrays: dict[str, zarr.Array] = {}

    def put(self, name: str, array: np.ndarray) -> None:
        """Write a small array from this process."""
        stored = self.create(name, array.shape, array.dtype)
        with self._stage.hiding_credentials():
            stored[...] = array

    def create(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> zarr.Array:
        """Add an array for workers to fill. Every chunk must be written, each by one writer."""
        dtype = np.dtype(dtype).newbyteorder("=")
        if not re.fullmatch(r"[A-Za-z]\w*", name) or name in self._arrays:
            raise ValueError(f"An array needs a new name of letters, digits and _, not {name!r}.")
        if dtype.kind not in NUMERIC_KINDS or not shape:
            raise ValueError(f"{name} must be rows of numbers, not {dtype} of shape {shape}.")
        rows, *row_shape = (max(1, int(size)) for size in shape)
        # A power of two, so that chunks line up with blocks of rows.
        fitting_rows = max(1, CHUNK_BYTES // (math.prod(row_shape) * dtype.itemsize))
        chunk_rows = min(rows, 1 << fitting_rows.bit_length() - 1)
        with self._stage.hiding_credentials():
            self._arrays[name] = zarr.create_array(
                (self._stage / name).store(read_only=False),
                shape=tuple(map(int, shape)),
                dtype=dtype,
                chunks=(chunk_rows, *row_shape),
                compressors=None,
                chunk_key_encoding={"name": "default", "separator": "."},
                zarr_format=3,
                config={"write_empty_chunks": True},
            )
        return self._arrays[name]

    def _finished_names(self) -> list[str]:
        written = set(staging.list_files(self._stage))
        for name, array in self._arrays.items():
            chunks = map(array.metadata.encode_chunk_key, np.ndindex(array.cdata_shape))
            for key in [METADATA, *chunks]:
                if f"{name}/{key}" not in written:
                    raise ValueError(
                        f"Nothing was saved, because {self._stage}/{name}/{key} was not written. "
                        "Save to a path that this process and every worker share."
                    )
        return list(self._arrays)


def check_target(
    path: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None
) -> None:
    """Raise now what `write_result` would refuse, so that a job can fail before its work."""
    target = Location.of(path, storage_options)
    with target.hiding_credentials():
        staging.check_replaceable(target)


@contextmanager
def write_result(
    path: str | os.PathLike[str],
    kind: str,
    parameters: Mapping[str, Any],
    values: Mapping[str, Any],
    *,
    storage_options: dict[str, Any] | None = None,
) -> Iterator[ResultWriter]:
    """Save a result when the block ends. Until then, an earlier one at `path` stays readable."""
    check_target(path, storage_options=storage_options)
    target = Location.of(path, storage_options)
    result_id = uuid.uuid4().hex
    stage = staging.stage_for(target, result_id)
    writer = ResultWriter(stage)
    try:
        yield writer
        with target.hiding_credentials():
            names = writer._finished_names()
            manifest = Manifest(result_id, kind, dict(parameters), dict(values), names)
            staging.publish(stage, target, manifest)
    finally:
        with target.hiding_credentials():
            staging.discard(stage, target, result_id)


class SavedResult:
    """One version of a saved result. Its arrays are read on demand."""

    def __init__(self, location: Location, manifest: Manifest) -> None:
        self.kind = manifest.kind
        self.parameters = manifest.parameters
        self.values = manifest.values
        self.names = tuple(manifest.arrays)
        self._location = location
        self._version = manifest.id, manifest.staged_in
        self._folder = location / manifest.staged_in if manifest.staged_in else location

    def __repr__(self) -> str:
        return f"<{self.kind} saved at {self._location}>"

    def source(self, name: str) -> Source:
        """An array's rows, read lazily. Reading fails once the result has been replaced."""
        if name not in self.names:
            raise ValueError(
                f"{self._location} has no array {name!r}. It has: {', '.join(self.names)}."
            )
        location = self._folder / name
        with self._unchanged():
            try:
                array = open_array(location)
            except FileNotFoundError:
                raise ValueError(
                    f"{self._location} is damaged: its array {name} is gone. Save it again."
                ) from None
        return _SavedRows(self, rows_of(array, location, fill_missing=False))

    def array(self, name: str) -> np.ndarray:
        """A whole array, in memory."""
        source = self.source(name)
        out = np.empty(source.shape, source.dtype)
        source.read(0, len(out), out)
        return out

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Check after reading, which also catches a replacement in the middle of it."""
        try:
            yield
        finally:
            with self._location.hiding_credentials():
                current = Manifest.read(self._location)
            if current is None or (current.id, current.staged_in) != self._version:
                raise ValueError(
                    f"{self._location} was replaced or removed after it was opened. Load it again."
                ) from None


class _SavedRows:
    """A source that gives the rows of one version of a result, or none."""

    def __init__(self, result: SavedResult, rows: Source) -> None:
        self.shape, self.dtype = rows.shape, rows.dtype
        self._result, self._rows = result, rows

    def __repr__(self) -> str:
        return repr(self._rows)

    @property
    def overhead(self) -> int:
        return self._rows.overhead

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        return self._rows.pieces(start, stop)

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        with self._result._unchanged():
            self._rows.read(start, stop, out)

    def locate(self, row: int) -> str:
        return self._rows.locate(row)


def read_result(
    path: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None
) -> SavedResult:
    """Open what `write_result` saved."""
    location = Location.of(path, storage_options)
    with location.hiding_credentials():
        if manifest := Manifest.read(location):
            return SavedResult(location, manifest)
        if location.exists():
            raise ValueError(
                f"{location} is not a saved distgpu result. Give the folder that `save` or a "
                "workflow step wrote."
            )
    # A writer that was killed between its two renames left the earlier result beside the path.
    if location.is_local and (manifest := Manifest.read(aside := staging.set_aside(location))):
        return SavedResult(aside, manifest)
    raise FileNotFoundError(f"{location} does not exist. Check the path.")
