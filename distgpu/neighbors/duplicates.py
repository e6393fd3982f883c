"""`find_duplicates` and its `Duplicates`: parameters, checks and results."""

from typing import Any

from distgpu.backend.metrics import DISTANCES
from distgpu.checks import Seed, checked_share, seed_for
from distgpu.neighbors.book import Goal
from distgpu.neighbors.jobs import Report, duplicates_job, find_earlier
from distgpu.neighbors.results import Request, RowArrays
from distgpu.runtime.inputs import as_input
from distgpu.runtime.output import Path, StorageOptions, check_output


class Duplicates(RowArrays):
    """Which rows repeat an earlier one, as `find_duplicates` returns it.

    Attributes
    ----------
    duplicate_of : int64 array of shape (n,)
        The most similar earlier row with at least the threshold's cosine, kept or not, else -1.
    similarity : float32 or float64 array of shape (n,)
        That cosine, else NaN.
    keep : bool array of shape (n,)
        Whether a row repeats none, as the first of a group does. Arrays are NumPy for a NumPy `X`,
        CuPy for a device array, and Dask arrays for the rest, with `out`, or once loaded.
    recall : float
        The share of the duplicates that were found, as a sample shows it. 1 for an exact search.
    method : {"exact", "cells"}
        Whether each row met all the earlier rows, or those that share a cell with it.
    parameters : dict
        Those of the call, with the seed that it used.
    """

    saved_kind, array_names = "find_duplicates", ("similarity", "duplicate_of", "keep")
    similarity: Any
    duplicate_of: Any
    keep: Any
    recall: float
    method: str

    @staticmethod
    def _values_of(report: Report) -> dict[str, Any]:
        return {"recall": float(report.recall), "method": "exact" if report.is_exact else "cells"}

    def __repr__(self) -> str:
        return (
            f"<Duplicates among {len(self.keep):,} rows, threshold={self.parameters['threshold']}, "
            f"method={self.method}, recall={self.recall:.4f}>"
        )


def find_duplicates(
    X: Any,
    threshold: float = 0.95,
    recall: float = 0.99,
    *,
    random_state: Seed = 0,
    out: Path = None,
    checkpoint: Path = None,
    storage_options: StorageOptions = None,
) -> Duplicates:
    """Find the rows that point nearly the same way as an earlier one.

    Parameters
    ----------
    X : array, Dataset or path of shape (n, d)
    threshold : float
        The least cosine of a duplicate: above 0, and at most 1.
    recall : float
        The share of the duplicates to find, above 0. With 1, the search is exact.
    random_state, out, checkpoint, storage_options
        As for `knn_graph`.

    Examples
    --------
    >>> found = find_duplicates([[1.0, 0.0], [0.0, 1.0], [3.0, 0.0]])
    >>> found.duplicate_of.tolist(), found.similarity.tolist(), found.keep.tolist()
    ([-1, -1, 0], [nan, nan, 1.0], [True, True, False])
    """
    check_output(out, storage_options)
    request = duplicates_request(X, threshold, recall, random_state)
    return Duplicates.from_request(request, out, checkpoint, storage_options)


def duplicates_request(data: Any, threshold: float, recall: float, random_state: Seed) -> Request:
    threshold, recall = checked_share("threshold", threshold), checked_share("recall", recall)
    method, seed = "auto" if recall < 1 else "exact", seed_for(random_state)
    goal = Goal(DISTANCES["cosine"], 1, method, recall, seed, only_earlier=True)
    job = duplicates_job(as_input(data, "X"), goal)
    parameters = {"threshold": threshold, "recall": recall, "random_state": seed}
    return Request(job, find_earlier, (goal, threshold), parameters)
