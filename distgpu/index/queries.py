"""Put queries to an index in batches, and gather or save what it finds."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distgpu.backend.arrays import on_gpu, to_host
from distgpu.backend.protocol import Array
from distgpu.backend.select import backend_holding
from distgpu.backend.selection import PAIR_BYTES, Neighbours
from distgpu.distances.neighbours import as_results
from distgpu.index.contents import Contents, Found, SearchOptions
from distgpu.runtime.gathering import Gathering
from distgpu.runtime.inputs import Input
from distgpu.runtime.jobs import in_form_of
from distgpu.runtime.output import StorageOptions
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.saving import stored_rows
from distgpu.runtime.settings import memory_limit

BATCH_BYTES, BATCHES_A_LIMIT = 1 << 30, 16


def batch_length(contents: Contents, options: SearchOptions) -> int:
    """How many queries to search at once: a power of two, as the length of a stored chunk is."""
    size = 2 * contents.width * contents.precision.dtype.itemsize
    found = min(options.k * options.refine, contents.n_rows)
    size += PAIR_BYTES * (found + min(options.n_probes, contents.most_probes))
    fitting = int(min(BATCH_BYTES, memory_limit() / BATCHES_A_LIMIT) / size)
    return 1 << max(fitting, 1).bit_length() - 1


def loaded(queries: Input, contents: Contents) -> Array:
    """Queries in the index's precision. Those on the host are checked to be finite."""
    with np.errstate(over="ignore"):
        values = queries.in_memory().astype(contents.precision.dtype, order="C", copy=False)
    if not on_gpu(values):
        queries.origin().require_finite(backend_holding(values), values)
    return values


def answers(
    contents: Contents, queries: Input, options: SearchOptions
) -> Iterator[tuple[range, Found]]:
    search: Callable[[Array], Found] = contents.searcher(options)
    everything, step = range(queries.shape[0]), batch_length(contents, options)
    for start in everything[::step]:
        rows = everything[start : start + step]
        batch = queries if rows == everything else queries.part(rows)
        values = loaded(batch, contents)
        with batch.origin().naming(backend_holding(values), values):
            found = search(values)
        report(Advanced("queries", rows.stop, len(everything)))
        yield rows, found


def found_on_host(contents: Contents, queries: Input, options: SearchOptions) -> Found:
    parts = [list(map(to_host, found)) for _, found in answers(contents, queries, options)]
    return Found(*map(np.concatenate, zip(*parts, strict=True)))


def gathered(contents: Contents, queries: Input, options: SearchOptions) -> tuple[Any, Any]:
    gathering = Gathering(queries)
    gathering.require_room(queries.shape[0] * options.k * (contents.precision.dtype.itemsize + 8))
    for rows, found in answers(contents, queries, options):
        results = _results(contents, found)
        gathering.put(rows, results if gathering.on_device else list(map(to_host, results)))
    distances, ids = (in_form_of(queries, array) for array in gathering.arrays)
    return distances, ids


def saved(
    contents: Contents,
    queries: Input,
    options: SearchOptions,
    out: Any,
    storage_options: StorageOptions,
) -> tuple[Any, Any]:
    from distgpu.formats.saved import write_result

    types = {"distances": contents.precision.dtype, "ids": np.dtype(np.int64)}
    shape = queries.shape[0], options.k
    parameters = {"k": options.k, "n_probes": options.n_probes, "refine": options.refine}
    with write_result(out, "search", parameters, {}, storage_options=storage_options) as writer:
        step = batch_length(contents, options)
        targets = [writer.target(name, shape, dtype, step) for name, dtype in types.items()]
        for rows, found in answers(contents, queries, options):
            for target, array in zip(targets, _results(contents, found), strict=True):
                target.write(rows, to_host(array))
    distances, ids = (stored_rows(writer.saved, name) for name in types)
    return distances, ids


def _results(contents: Contents, found: Found) -> tuple[Array, Array]:
    return as_results(contents.metric, Neighbours(found.costs, found.ids))
