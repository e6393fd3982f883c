"""Inverted lists as Faiss keeps them, from ready-made centres, words and codes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distgpu.formats.disk_space import reserve
from distgpu.formats.faiss_file import Workshop, behind_transforms


class Coarse(NamedTuple):
    centres: np.ndarray
    is_product: bool
    normalises: bool
    rotation: np.ndarray | None
    words: np.ndarray | None
    """By word and column, or None for whole rows."""
    columns: np.ndarray
    """Each subspace's columns, and then -1."""


class Stretch(NamedTuple):
    """Entries that are sorted by list. Whole rows are float32."""

    codes: np.ndarray
    ids: np.ndarray
    sizes: np.ndarray


def ivf_index(
    workshop: Workshop,
    coarse: Coarse,
    sizes: np.ndarray,
    stretches: Iterable[Stretch],
    n_probes: int,
    on_disk: bool,
) -> Any:
    faiss, width, transforms = workshop.faiss, coarse.centres.shape[1], []
    if coarse.normalises:
        transforms.append(faiss.NormalizationTransform(width))
    if coarse.rotation is not None:
        transforms.append(rotation := faiss.LinearTransform(width, width, False))
        faiss.copy_array_to_vector(coarse.rotation.astype(np.float32).ravel(), rotation.A)
        rotation.is_trained = rotation.is_orthonormal = True
    if coarse.columns.size > width:
        places = coarse.columns.astype(np.int32).ravel()
        transforms.append(
            faiss.RemapDimensionsTransform(width, len(places), faiss.swig_ptr(places))
        )
    index = _trained(faiss, coarse)
    lists = _empty_lists(workshop, sizes, index.code_size, on_disk)
    _fill(faiss, lists, stretches)
    if on_disk:
        lists.filename = workshop.lists_name
    index.replace_invlists(lists, False)
    index.referenced_objects = [*getattr(index, "referenced_objects", []), lists]
    index.ntotal, index.nprobe = int(sizes.sum()), n_probes
    return behind_transforms(faiss, index, transforms)


def _trained(faiss: Any, coarse: Coarse) -> Any:
    def padded(rows: np.ndarray) -> np.ndarray:
        return np.where(coarse.columns >= 0, rows[:, coarse.columns], 0).astype(np.float32)

    metric = faiss.METRIC_INNER_PRODUCT if coarse.is_product else faiss.METRIC_L2
    count, width = len(coarse.centres), coarse.columns.size
    quantizer = faiss.IndexFlat(width, metric)
    quantizer.add(padded(coarse.centres).reshape(count, width))
    if coarse.words is None:
        return faiss.IndexIVFFlat(quantizer, width, count, metric)
    bits = len(coarse.words).bit_length() - 1
    index = faiss.IndexIVFPQ(quantizer, width, count, len(coarse.columns), bits, metric)
    faiss.copy_array_to_vector(padded(coarse.words).swapaxes(0, 1).ravel(), index.pq.centroids)
    index.is_trained = True
    return index


def _empty_lists(workshop: Workshop, sizes: np.ndarray, code_bytes: int, on_disk: bool) -> Any:
    """Empty lists of their final sizes. Lists that grew would leave gaps, and be copied."""
    faiss = workshop.faiss
    if not on_disk:
        lists = faiss.ArrayInvertedLists(len(sizes), code_bytes)
        for label in np.flatnonzero(sizes).tolist():
            lists.resize(label, int(sizes[label]))
        return lists
    lists = faiss.OnDiskInvertedLists(len(sizes), code_bytes, workshop.lists_draft)
    lengths = sizes.astype(np.uint64)
    lists.set_all_lists_sizes(faiss.swig_ptr(lengths))
    lists.totsize = max(1, int(sizes.sum()) * (code_bytes + 8))
    with Path(workshop.lists_draft).open("wb") as file:
        reserve(file, lists.totsize)
    lists.do_mmap()
    return lists


def _fill(faiss: Any, lists: Any, stretches: Iterable[Stretch]) -> None:
    filled = np.zeros(lists.nlist, int)
    for codes, ids, sizes in stretches:
        codes, ends = np.ascontiguousarray(codes).view(np.uint8), sizes.cumsum()
        for label in np.flatnonzero(sizes).tolist():
            own = slice(ends[label] - sizes[label], ends[label])
            pointers = faiss.swig_ptr(ids[own]), faiss.swig_ptr(codes[own])
            lists.update_entries(label, int(filled[label]), int(sizes[label]), *pointers)
        filled += sizes[: len(filled)]
