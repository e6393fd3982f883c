"""The linear kernel, about a point among the rows.

Products of rows that lie far from 0 have no digits left for their differences. Since the
coefficients add up to 0, moving all the rows changes only the intercept.
"""

from types import ModuleType

import numpy as np
from scipy import sparse

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array, Backend
from distgpu.svm.smo import Descent

STRIP_VALUES, LEAST_STRIP = 1 << 17, 16
"""Vectors are widened in strips of about so many values, and at least so many columns."""


def centre_of(backend: Backend, rows: Array) -> Array:
    """In each column, the median of three medians of three, which an outlier does not move."""
    sample = rows[backend.asarray(np.arange(9).reshape(3, 3) * len(rows) // 9)]
    return _median(backend.xp, *_median(backend.xp, *sample))


def moved_back(
    backend: Backend, descent: Descent, costs: np.ndarray, centred: Array, centre: Array
) -> Descent:
    """From the solution for centred rows, that for the rows as they were."""
    coefficients, support = descent.coefficients.copy(), np.flatnonzero(descent.coefficients != 0)
    if not len(support):
        return descent
    # Rounding left their sum near 0, which the rows' offset would magnify.
    sizes = abs(coefficients[support])
    freest = support[np.minimum(sizes, costs[support] - sizes).argmax()]
    coefficients[freest] -= coefficients[support].sum()
    vectors = to_host(centred[backend.asarray(support)])
    normal = np.einsum("i,ij->j", coefficients[support], vectors)
    intercept = descent.intercept - float((normal * to_host(centre)).sum())
    return descent._replace(coefficients=coefficients, intercept=intercept)


def normals(weights: sparse.csr_array, vectors: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """For each pair, the weighted sum of the centred vectors, in float64."""
    step = max(LEAST_STRIP, STRIP_VALUES // len(vectors))
    strips = (slice(first, first + step) for first in range(0, len(centre), step))
    return np.hstack([weights @ (vectors[:, own].astype(float) - centre[own]) for own in strips])


def _median(xp: ModuleType, first: Array, second: Array, third: Array) -> Array:
    return third.clip(xp.minimum(first, second), xp.maximum(first, second))
