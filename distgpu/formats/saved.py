"""Saved results: a Zarr group of plain arrays, or one array, with parameters and values as JSON."""

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr
from numpy.typing import DTypeLike

from distgpu.formats.location import Location, Place
from distgpu.formats.manifest import METADATA, REMOVED, ROOT, Manifest
from distgpu.formats.ownership import check_replaceable, is_staged
from distgpu.formats.source import TEXT, Source, Wrapper, row_bytes
from distgpu.formats.stage_local import LocalStage, set_aside, target_name
from distgpu.formats.stage_remote import RemoteStage
from distgpu.formats.zarr_source import NUMERIC_KINDS, open_array, rows_of

CHUNK_BYTES = 4 << 20
_LOOKS = 3
_noting: ContextVar[tuple[Location, list["SavedResult"]] | None] = ContextVar(
    "noting", default=None
)


class RowTarget(NamedTuple):
    """A staged array, as any process may fill it."""

    array: zarr.Array
    stage: Location

    @property
    def chunk_rows(self) -> int:
        return self.array.chunks[0]

    def write(self, rows: range, values: np.ndarray) -> None:
        """Whole chunks only."""
        with self.stage.hiding_credentials():
            self.array[rows.start : rows.stop] = values


class ResultWriter:
    """Adds arrays to a result that nobody can see yet."""

    saved: "SavedResult"
    """Once the save has ended, its own result, even if another save has replaced that since."""

    def __init__(self, stage: Location) -> None:
        self._stage = stage
        self._arrays: dict[str, zarr.Array] = {}

    def put(self, name: str, array: np.ndarray) -> None:
        """Write a small array from this process."""
        stored = self.create(name, array.shape, array.dtype)
        with self._stage.hiding_credentials():
            stored[...] = array

    def target(
        self, name: str, shape: Sequence[int], dtype: DTypeLike, most_rows: int
    ) -> RowTarget:
        """As `create`, with no more rows in a chunk than its writer can hold."""
        return RowTarget(self.create(name, shape, dtype, most_rows), self._stage)

    def create(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DTypeLike,
        most_rows: int = CHUNK_BYTES,
        across: Sequence[int] = (),
    ) -> zarr.Array:
        """Add an array for workers to fill. Every chunk must be written, each by one writer.

        A chunk holds whole rows, or parts of them with the shape `across`.
        """
        dtype = np.dtype(dtype).newbyteorder("=")
        if self._arrays and ROOT in (name, *self._arrays):
            raise ValueError("A result that is itself an array can hold no other.")
        if not re.fullmatch(rf"[A-Za-z]\w*|{ROOT}", name) or name in self._arrays:
            raise ValueError(f"An array needs a new name of letters, digits and _, not {name!r}.")
        if not shape or not (dtype.kind in NUMERIC_KINDS or (dtype == TEXT and len(shape) == 1)):
            raise ValueError(f"{name} must be rows of numbers, not {dtype} of shape {shape}.")
        rows, *row_shape = (max(1, int(size)) for size in (shape[0], *(across or shape[1:])))
        # A power of two, so that chunks line up with blocks of rows.
        fitting_rows = max(1, CHUNK_BYTES // row_bytes((rows, *row_shape), dtype))
        chunk_rows = min(rows, 1 << min(fitting_rows, most_rows).bit_length() - 1)
        with self._stage.hiding_credentials():
            self._arrays[name] = zarr.create_array(
                (self._stage / name).store(read_only=False),
                shape=tuple(map(int, shape)),
                dtype=str if dtype == TEXT else dtype,
                chunks=(chunk_rows, *row_shape),
                compressors=None,
                chunk_key_encoding={"name": "default", "separator": "."},
                zarr_format=3,
                config={"write_empty_chunks": True},
            )
        return self._arrays[name]

    def _finished_names(self, written: set[str]) -> list[str]:
        for name, array in self._arrays.items():
            chunks = map(array.metadata.encode_chunk_key, np.ndindex(array.cdata_shape))
            for key in [METADATA, *chunks]:
                if f"{name}/{key}" not in written:
                    raise ValueError(
                        f"Nothing was saved, because {self._stage}/{name}/{key} was not written. "
                        "Save to a path that this process and every worker share."
                    )
        return list(self._arrays)


def check_target(path: Place, *, storage_options: dict[str, Any] | None = None) -> None:
    """Raise now what `write_result` would refuse, so that a job can fail before its work."""
    target = Location.of(path, storage_options)
    with target.hiding_credentials():
        check_replaceable(target)


@contextmanager
def write_result(
    path: Place,
    kind: str,
    parameters: Mapping[str, Any],
    values: Mapping[str, Any],
    *,
    storage_options: dict[str, Any] | None = None,
) -> Iterator[ResultWriter]:
    """Save a result when the block ends. Until then, an earlier one at `path` stays readable.

    `values` are read only then, so the block may add to them.
    """
    check_target(target := Location.of(path, storage_options))
    save_id = uuid.uuid4().hex
    with staging(target, save_id) as stage:
        writer = ResultWriter(stage.folder)
        yield writer
        with target.hiding_credentials():
            names = writer._finished_names(set(stage.files()))
            manifest = Manifest(save_id, kind, dict(parameters), dict(values), names)
            writer.saved = SavedResult(target, stage.publish(manifest))
    if (noting := _noting.get()) and noting[0].url == target.url:
        noting[1].append(writer.saved)


@contextmanager
def noting_saves(target: Location) -> Iterator[list["SavedResult"]]:
    """Collect what the block saves there. Reading the path might find another process's result."""
    token = _noting.set((target, saves := list[SavedResult]()))
    try:
        yield saves
    finally:
        _noting.reset(token)


def remove_result(path: Place) -> None:
    """Delete a result, if there is one, and what dead saves left. It is whole until it is gone."""
    check_target(target := Location.of(path))
    _remove(target)


def remove_results(folder: Place) -> None:
    """Delete the results directly inside a folder, and the folder if nothing else is in it."""
    location = Location.of(folder)
    with location.hiding_credentials():
        fs, root = location.filesystem()
        fs.invalidate_cache()
        try:
            entries = {path[len(root) :].strip("/") for path in fs.ls(root, detail=False)}
        except FileNotFoundError:
            return
    names = map(target_name, entries) if location.is_local else entries
    for name in sorted({name for name in names if name and not is_staged(name)}):
        target = location / name
        if not (target.is_local and Path(target.url).is_symlink()) and _is_ours(target):
            _remove(target)
    if location.is_local:
        with suppress(OSError):
            Path(location.url).rmdir()


def _is_ours(target: Location) -> bool:
    try:
        check_target(target)
    except ValueError:
        return False
    return True


def _remove(target: Location) -> None:
    with staging(target, uuid.uuid4().hex) as stage, target.hiding_credentials():
        stage.remove_result()


@contextmanager
def staging(
    target: Location,
    save_id: str,
    local: type[LocalStage] = LocalStage,
    remote: type[RemoteStage] = RemoteStage,
) -> Iterator[Any]:
    """Hold a stage of the kind that suits the target. The block's errors pass as they are."""
    with ExitStack() as stack:
        with target.hiding_credentials():
            stage = (local if target.is_local else remote)(target, save_id)
            stack.enter_context(stage.held())
        yield stage


class SavedResult:
    """One version of a saved result. Its arrays are read on demand."""

    def __init__(self, location: Location, manifest: Manifest) -> None:
        self.id, self.kind = manifest.id, manifest.kind
        self.parameters = manifest.parameters
        self.values = manifest.values
        self.names = tuple(manifest.arrays)
        self.location = location
        self._version = manifest.id, manifest.staged_in
        self._folder = location / manifest.staged_in if manifest.staged_in else location

    def __repr__(self) -> str:
        return f"<{self.kind} saved at {self.location}>"

    def source(self, name: str) -> Source:
        """An array's rows, read lazily. Reading fails once the result has been replaced."""
        if name not in self.names:
            raise ValueError(
                f"{self.location} has no array {name!r}. It has: {', '.join(self.names)}."
            )
        is_the_path = name == ROOT and self._folder == self.location
        location = self.location if is_the_path else self._folder / name
        with self._unchanged():
            try:
                array = open_array(location)
            except FileNotFoundError:
                raise ValueError(
                    f"{self.location} is damaged: its array {name} is gone. Save it again."
                ) from None
        return _SavedRows(self, rows_of(array, location, fill_missing=False, may_be_text=True))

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
            with self.location.hiding_credentials():
                current = Manifest.read(self.location)
            if current is None or (current.id, current.staged_in) != self._version:
                raise ValueError(
                    f"{self.location} was replaced or removed after it was opened. Load it again."
                ) from None


class _SavedRows(Wrapper):
    """A source that gives the rows of one version of a result, or none."""

    def __init__(self, result: SavedResult, rows: Source) -> None:
        super().__init__(rows)
        self._result = result

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        with self._result._unchanged():
            self._source.read(start, stop, out)


def read_result(path: Place, *, storage_options: dict[str, Any] | None = None) -> SavedResult:
    """Open what `write_result` saved."""
    location = Location.of(path, storage_options)
    with location.hiding_credentials():
        # A save may put a result in place between any two of these looks.
        for _ in range(_LOOKS):
            if manifest := Manifest.read(location):
                if manifest.kind != REMOVED:
                    return SavedResult(location, manifest)
                is_taken = False
            elif location.is_local:
                # Between a save's two renames, the earlier result is beside the path.
                is_taken, aside = location.exists(), set_aside(location)
                if not is_taken and (manifest := Manifest.read(aside)):
                    return SavedResult(aside, manifest)
            else:
                fs, root = location.filesystem()
                is_taken = not all(map(is_staged, location.files())) or fs.isfile(root)
    if is_taken:
        raise ValueError(
            f"{location} is not a saved distgpu result. Give the folder that `save` or a "
            "workflow step wrote."
        )
    raise FileNotFoundError(f"{location} does not exist. Check the path.")
