"""Hand an index's lists to Faiss, a stretch of entries at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.inverted import subspace_columns
from distgpu.formats.faiss_file import Workshop, require_float32
from distgpu.formats.faiss_ivf import Coarse, Stretch, ivf_index
from distgpu.index.ivf.entries import Entries, total_sizes
from distgpu.index.ivf.quantizer import Quantizer
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.room import host_room
from distgpu.runtime.settings import memory_limit
from distgpu.runtime.shelves import runs

STRETCH_BYTES, STRETCHES_A_LIMIT = 64 << 20, 8
FAR = 4
"""No unit row is as near to a centre of this length as to any true one."""


def as_faiss(
    workshop: Workshop,
    quantizer: Quantizer,
    parts: Sequence[Entries],
    n_probes: int,
    on_disk: bool | None,
) -> Any:
    centres, metric, words = quantizer.centres, quantizer.metric, quantizer.words
    (n_lists, width), sizes = centres.shape, total_sizes(parts, quantizer.n_labels)
    require_float32(abs(centres).max(axis=1).clip(quantizer.spread), metric.product)
    if sizes[n_lists:].any():  # all-zero rows, which Faiss keeps and does not probe
        centres = np.vstack([centres, FAR * np.eye(1, width)])
    columns = subspace_columns(width, quantizer.subspaces or 1)
    coarse = Coarse(centres, metric.product, metric.unit_rows, quantizer.rotation, words, columns)
    entry_bytes = 8 + (4 * width if words is None else quantizer.code_type(centres.dtype).itemsize)
    if on_disk is None:
        on_disk = sizes.sum() * entry_bytes > host_room() / 2
    step = math.ceil(min(STRETCH_BYTES, memory_limit() / STRETCHES_A_LIMIT) / entry_bytes)
    stretches = _stretches(parts, step, words is None)
    return ivf_index(
        workshop, coarse, sizes[: len(centres)], stretches, min(n_probes, n_lists), on_disk
    )


def _stretches(parts: Sequence[Entries], step: int, are_rows: bool) -> Iterator[Stretch]:
    done, total = 0, sum(part.count for part in parts)
    for part in parts:
        for edges in part.edges():
            for own in runs(range(edges[0], edges[-1]), step):
                codes, ids = (to_host(given.part(own).in_memory()) for given in part.inputs[:2])
                codes = codes.astype(np.float32, copy=False) if are_rows else codes
                yield Stretch(codes, ids, np.diff(edges.clip(own.start, own.stop)))
                report(Advanced("writing the Faiss index", done := done + len(own), total))
