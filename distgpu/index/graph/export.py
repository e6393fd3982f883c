"""Hand a graph index to Faiss as HNSW, whose search then takes the same steps as ours."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from distgpu.backend.arrays import pieces_of, to_host
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import precision_for
from distgpu.backend.select import get_backend
from distgpu.formats.faiss_file import behind_transforms, require_float32
from distgpu.index.graph.jobs import Design
from distgpu.index.graph.layers import Summit, places_of, unfolded
from distgpu.runtime.inputs import Input
from distgpu.runtime.memory import NoRoomError
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.room import host_room

LINK_BYTES, ROW_BYTES = 16, 64
"""What a row takes for each link, and in all, beside its values. Faiss copies those as it grows."""


def as_faiss(
    faiss: ModuleType,
    design: Design,
    width: int,
    arrays: dict[str, Input],
    summit: Summit,
    n_probes: int,
) -> Any:
    """Under cosine, distances are squared ones between unit rows, which keeps small angles apart.

    An all-zero row is at a right angle to all others, so it gets a column of its own.
    """
    metric, degree, _ = design
    count, transforms = arrays["levels"].shape[0] if arrays else 0, []
    _require_room(count * (8 * width + LINK_BYTES * degree + ROW_BYTES))
    sizes = np.concatenate([[], *(abs(piece).max(axis=1) for piece in _pieces(arrays, metric))])
    require_float32(sizes, metric.product)
    has_blanks = metric.unit_rows and not sizes.all()
    if metric.unit_rows:
        transforms.append(faiss.NormalizationTransform(width))
    if has_blanks:
        transforms.append(faiss.RemapDimensionsTransform(width, width + 1, False))
    kind = faiss.METRIC_INNER_PRODUCT if metric.product else faiss.METRIC_L2
    index = graph = faiss.IndexHNSWFlat(width + has_blanks, degree // 2, kind)
    if "ids" in arrays:
        index = faiss.IndexIDMap(graph)
        faiss.copy_array_to_vector(to_host(arrays["ids"].in_memory()), index.id_map)
    storage = faiss.downcast_index(graph.storage)
    for piece in _pieces(arrays, metric):
        storage.add(np.column_stack([piece, ~piece.any(axis=1)]) if has_blanks else piece)
        report(Advanced("writing the Faiss index", storage.ntotal, count))
    if arrays:
        _set_links(faiss, graph.hnsw, arrays, summit)
    index.ntotal = graph.ntotal = count
    graph.hnsw.efSearch = min(n_probes, max(count, 1))
    return behind_transforms(faiss, index, transforms)


def _require_room(size: int) -> None:
    if size > (room := host_room()):
        raise NoRoomError(
            f"Faiss holds an HNSW index in memory, so writing this one takes {size / 1e9:,.2f} GB, "
            f"and only {max(room, 0) / 1e9:,.2f} GB is free. Save it, and call to_faiss on a "
            "machine that could serve it."
        )


def _pieces(arrays: dict[str, Input], metric: Metric) -> Iterator[np.ndarray]:
    """The rows as the metric sees them."""
    if rows := arrays.get("vectors"):
        for start, stop in pieces_of(0, rows.shape[0], rows.shape[1]):
            values = to_host(rows.part(range(start, stop)).in_memory())
            yield get_backend("cpu").prepare(values, metric, precision_for(rows.dtype)).values


def _set_links(faiss: ModuleType, hnsw: Any, arrays: dict[str, Input], summit: Summit) -> None:
    """Faiss keeps each row's lists side by side, from level 0 up."""
    links, upper, levels = (
        to_host(arrays[name].in_memory()) for name in ("links", "upper_links", "levels")
    )
    (count, degree), n_upper = links.shape, int(levels.sum())
    firsts = np.append(places_of(levels), n_upper) + np.arange(count + 1)
    lists, is_upper = np.empty((count + n_upper, degree), np.int32), np.ones(count + n_upper, bool)
    is_upper[firsts[:-1]] = False
    lists[~is_upper], lists[is_upper] = links, unfolded(upper)[:n_upper, :degree]

    # Faiss draws the level of a row that it adds from these chances. Ours may go higher.
    chances = faiss.vector_to_array(hnsw.assign_probas)
    chances = np.pad(chances, (0, max(0, summit.top + 1 - len(chances))))
    for vector, values in (
        (hnsw.assign_probas, chances),
        (hnsw.cum_nneighbor_per_level, degree * np.arange(len(chances) + 1, dtype=np.int32)),
        (hnsw.levels, levels.astype(np.int32) + 1),
        (hnsw.offsets, (degree * firsts).astype(np.uint64)),
        (hnsw.neighbors, lists.ravel()),
    ):
        faiss.copy_array_to_vector(values, vector)
    hnsw.entry_point, hnsw.max_level = summit
