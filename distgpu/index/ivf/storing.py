"""The values and the arrays of a saved IVF index."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distgpu.backend.metrics import METRICS
from distgpu.formats.saved import SavedResult
from distgpu.index.ivf.entries import ENTRY_NAMES, Entries, code_type
from distgpu.index.ivf.quantizer import Quantizer
from distgpu.index.ivf.sources import Source, no_digests
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.residence import end_to_end


def values_of(quantizer: Quantizer, sources: Sequence[Source]) -> dict[str, Any]:
    records = [{"length": source.length, "at": source.whereabouts} for source in sources]
    return {"spread": quantizer.spread, "pq_dim": quantizer.subspaces, "sources": records}


def model_arrays(
    quantizer: Quantizer, sizes: Sequence[np.ndarray], sources: Sequence[Source]
) -> dict[str, np.ndarray]:
    if not sources:
        return quantizer.arrays
    runs, digests = np.concatenate(sizes), np.concatenate([source.digests for source in sources])
    totals = runs.sum(axis=0)[: len(quantizer.centres)]
    return quantizer.arrays | {"list_sizes": totals, "run_sizes": runs, "source_digests": digests}


def entry_arrays(parts: Sequence[Entries]) -> dict[str, Any]:
    names = ENTRY_NAMES[: max((len(part.arrays) for part in parts), default=0)]
    columns = {name: [getattr(part, name) for part in parts] for name in names}
    return {name: end_to_end(own, code_type(own)) for name, own in columns.items()}


def read_lists(saved: SavedResult) -> tuple[Quantizer, tuple[Entries, ...], tuple[Source, ...]]:
    """The entries stay in storage."""
    values = saved.values
    words, rotation = (
        saved.array(n) if n in saved.names else None for n in ("codebooks", "rotation")
    )
    centres, metric = saved.array("cluster_centers"), METRICS[saved.parameters["metric"]]
    quantizer = Quantizer(metric, centres, values["spread"], words, values["pq_dim"], rotation)
    if not (records := values["sources"]):
        return quantizer, (), ()
    ends = np.cumsum([len(no_digests(record["length"], centres.shape[1])) for record in records])
    digests = np.split(saved.array("source_digests"), ends[:-1])
    sources = tuple(
        Source(record["length"], own, record["at"] and tuple(record["at"]))
        for record, own in zip(records, digests, strict=True)
    )
    arrays = [Dataset(saved.source(name)) for name in ENTRY_NAMES if name in saved.names]
    return quantizer, (Entries.of(arrays, saved.array("run_sizes")),), sources
