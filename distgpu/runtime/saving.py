"""Write arrays to a saved result, from this process or by the workers, and open them again."""

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from distgpu.backend.arrays import to_host
from distgpu.runtime.computing import local_threads
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.inputs import current_client, is_dask, require_reachable
from distgpu.runtime.output import StorageOptions

if TYPE_CHECKING:
    from distgpu.formats.location import Place
    from distgpu.formats.saved import ResultWriter, SavedResult

CHUNKS_A_WRITE = 8
"""The most stored chunks that one task writes. Few chunks of lazy results are larger."""


class Saving(NamedTuple):
    """Where to write a result, and what as."""

    path: Any
    storage_options: StorageOptions
    kind: str
    parameters: Mapping[str, Any]

    def write(self, values: Mapping[str, Any], arrays: Mapping[str, Any]) -> "SavedResult":
        """One Zarr group, whole or not at all."""
        from distgpu.formats.saved import write_result

        path, options, kind, parameters = self
        with write_result(path, kind, parameters, values, storage_options=options) as writer:
            write_arrays(writer, arrays)
        return writer.saved


def stored_rows(saved: "SavedResult", name: str) -> Any:
    """A Dask array that reads one of a result's arrays."""
    return Dataset(saved.source(name)).to_dask()


def reopened(saved: "SavedResult", arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are Dask arrays, as read from the result to which they were just written."""
    return _read_back(saved, [name for name, array in arrays.items() if is_dask(array)])


def _read_back(saved: "SavedResult", names: Iterable[str]) -> dict[str, Any]:
    """Empty if another save is replacing the result already."""
    try:
        return {name: stored_rows(saved, name) for name in names}
    except (ValueError, FileNotFoundError):
        return {}


def write_arrays(writer: "ResultWriter", arrays: Mapping[str, Any]) -> None:
    """Add arrays to a result. The workers write Dask arrays, each chunk from one task."""
    sources: list[Any] = []
    targets: list[Any] = []
    for name, array in arrays.items():
        if is_dask(array):
            require_reachable(array, name)
            target = writer.create(name, array.shape, array.dtype, across=array.chunksize[1:])
            sources.append(_aligned(array, *target.chunks))
            targets.append(target)
        else:
            writer.put(name, to_host(array))
    if not sources:
        return
    import dask.array as da

    if client := current_client():
        from distgpu.runtime.watch import Watch

        stored = da.store(sources, targets, lock=False, compute=False)
        with Watch(client) as watch:
            watch.compute(stored, "a result")
    else:
        with local_threads() as options:
            da.store(sources, targets, lock=False, **options)


def save_arrays(
    target: "Place", kind: str, parameters: Mapping[str, Any], arrays: Mapping[str, Any]
) -> tuple[Any, ...]:
    """Save arrays, and return Dask arrays that read them from `target`."""
    saved = Saving(target, None, kind, parameters).write({}, arrays)
    return tuple((_read_back(saved, arrays) or arrays).values())


def _aligned(array: Any, stored_rows: int, *across: int) -> Any:
    """Move each cut to the end of a stored chunk, since two writers of one would lose rows.

    Chunks are joined no further, for their size was chosen to fit in memory.
    """
    cuts = {min(end + -end % stored_rows, len(array)) for end in accumulate(array.chunks[0])}
    cuts.update(range(0, len(array), stored_rows * CHUNKS_A_WRITE))
    sizes = tuple(stop - start for start, stop in pairwise(sorted(cuts)))
    return array.rechunk((sizes or -1, *across))


def write_array(path: "Place", array: Any, storage_options: StorageOptions = None) -> Any:
    """Save a Dask array as the Zarr array at `path`, and return one that reads it from there."""
    from distgpu.formats.manifest import ROOT

    return stored_rows(Saving(path, storage_options, "matrix", {}).write({}, {ROOT: array}), ROOT)
