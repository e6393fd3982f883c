"""The sizes of a step's clusters or lists, in a form that stays small."""

from typing import Any

import numpy as np

from distgpu.formats.saved import SavedResult
from distgpu.runtime.computing import computed
from distgpu.workflow.inputs import saved_arrays

MOST_RANKS = 200


def sizes_of(result: Any, saved: SavedResult) -> dict[str, Any] | None:
    """Largest first, at up to `MOST_RANKS` evenly spaced ranks. Label -1 is no cluster, but
    it may be a class."""
    noise, names = 0, None
    if hasattr(result, "list_sizes_"):
        kind, sizes = "list", result.list_sizes_
    elif hasattr(result, "cluster_sizes_"):
        kind, sizes = "cluster", result.cluster_sizes_
    elif "labels" in saved.names and saved.parameters.get("classifier"):
        found = np.unique(saved_arrays(saved, ["labels"]), return_counts=True)
        kind, (names, sizes) = "class", (computed(array, "labels") for array in found)
    elif "labels" in saved.names:
        counts = computed(np.bincount(saved_arrays(saved, ["labels"]) + 1), "labels")
        kind, noise, sizes = "cluster", int(counts[0]), counts[1:]
    else:
        return None
    ranks = np.linspace(1, len(sizes), min(len(sizes), MOST_RANKS)).round().astype(int)
    chosen = np.argsort(-sizes, kind="stable")[ranks - 1]
    return {
        "of": kind,
        "count": len(sizes),
        "rows": int(sizes.sum()),
        "noise": noise,
        "ranks": ranks.tolist(),
        "labels": (chosen if names is None else names[chosen]).tolist(),
        "sizes": sizes[chosen].tolist(),
    }
