"""Rows as a metric wants them: centred, scaled to sum 1, or as zeros and ones."""

import numpy as np

from distgpu.backend.arrays import on_gpu
from distgpu.backend.metrics import INNER_PRODUCT, Distance, View
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import THIN, Array, Backend, NonFiniteError, Rows
from distgpu.backend.select import backend_holding
from distgpu.runtime.inputs import Input, Origin, load

COPIES = 3
"""The most copies of some rows that viewing them makes at once."""


def viewed(
    backend: Backend, values: Array, distance: Distance, precision: Precision, origin: Origin
) -> Array:
    """Each row's bits depend on that row alone. One outside the metric's domain is an error.

    Rows that are left as they are have their NaN and infinity found where they are compared.
    """
    if (view := distance.view) is View.AS_IS:
        return values
    origin.require_finite(backend, values)
    xp, values = backend.xp, values.astype(precision.dtype)
    if view is View.NONZERO:
        return (values != 0).astype(precision.dtype)
    lowest, highest = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    # A power of two changes no digit, and keeps the sums in range.
    values = xp.ldexp(values, -xp.frexp(xp.maximum(highest, -lowest))[1])
    ones = Rows(xp.ones((1, values.shape[1]), precision.dtype), precision)

    def sums() -> Array:
        """In the reference's order, which a library's sum would not keep for every shape."""
        return backend.matrix(Rows(values, precision), ones, INNER_PRODUCT)

    if view is View.CENTRED:
        for _ in range(2):  # the second time takes out the first mean's rounding
            values -= sums() / values.shape[1]
        return values * (lowest < highest)
    require_distributions(lowest[:, 0] < 0, highest[:, 0] == 0, origin)
    return as_shares(backend, values, sums(), view)


def whole(side: Input, distance: Distance, precision: Precision) -> Array:
    """All the rows of the side that goes to every worker, viewed on the device that has them."""
    values = side.in_memory()
    backend = backend_holding(values)
    values = load(values, backend)
    if not on_gpu(values):  # before it is sent anywhere
        side.origin().require_finite(backend, values)
    return viewed(backend, values, distance, precision, side.origin())


def require_summable(backend: Backend, rows: Array, others: Array) -> None:
    """Before `sum_terms`, which checks only a thin matrix's rows itself."""
    is_thin = min(len(rows), len(others)) <= THIN
    if not is_thin and any(backend.find_non_finite(side) is not None for side in (rows, others)):
        raise NonFiniteError


def require_distributions(has_negative: Array, lacks_positive: Array, origin: Origin) -> None:
    if (is_bad := has_negative | lacks_positive).any():
        row = int(is_bad.argmax())
        fault = "a negative value" if has_negative[row] else "only zeros"
        origin.refuse(row, f"{fault}, which this metric cannot scale to a distribution,")


def as_shares(backend: Backend, values: Array, sums: Array, view: View) -> Array:
    """Overwrites `values`."""
    values /= sums
    return values if view is View.SHARES else backend.xp.sqrt(values * np.float32(0.5))
