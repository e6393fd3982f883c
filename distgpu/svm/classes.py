"""The labels of a fit: its classes, their pairs, and what each row's mistakes cost."""

from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from distgpu.backend.arrays import to_host
from distgpu.kmeans.parameters import as_weights
from distgpu.runtime.inputs import Home, Input, is_dask
from distgpu.runtime.per_row import per_row

MOST_CLASSES = 2048


class Classes:
    """Numbered in the order of their labels. The first of a pair has the positive sign."""

    def __init__(self, codes: np.ndarray) -> None:
        self.codes, self.sizes = codes, np.bincount(codes)

    @cached_property
    def _rows(self) -> list[np.ndarray]:
        return np.split(np.argsort(self.codes, kind="stable"), self.sizes.cumsum()[:-1])

    @cached_property
    def pairs(self) -> np.ndarray:
        return pairs_of(len(self.sizes))

    def rows_of(self, pair: int) -> np.ndarray:
        if len(self.sizes) == 2:
            return np.arange(len(self.codes))
        return np.sort(np.concatenate([self._rows[own] for own in self.pairs[pair]]))


def pairs_of(n_classes: int) -> np.ndarray:
    """(0, 1), (0, 2), ... (1, 2), ..."""
    return np.argwhere(~np.tri(n_classes, dtype=bool))


def labels_on_host(y: Any, n_rows: int) -> np.ndarray:
    if y is None:
        raise ValueError("SVC requires y to be passed, but the target y is None.")
    labels = per_row(y, "y")
    labels = Input("y", labels, Home.LAZY).in_memory() if is_dask(labels) else labels
    if np.ma.is_masked(labels):
        raise ValueError("y has masked values. Fill them in or leave those rows out.")
    labels = to_host(labels)
    # scikit-learn takes no StringDType, and NumPy makes text of a list's NaN and numbers.
    if labels.dtype.kind == "T":
        labels = labels.astype(object)
    elif labels.dtype.kind == "U" and isinstance(y, list | tuple):
        _distinct(np.array(y, object))
    labels = labels if labels.ndim == 1 else column_or_1d(labels, warn=True)
    if len(labels) != n_rows:
        raise ValueError(
            f"y has {len(labels):,} labels, but X has {n_rows:,} rows. Give one label for each row."
        )
    return labels


def encoded(labels: np.ndarray) -> tuple[np.ndarray, Classes]:
    """The distinct labels, and the rows' classes."""
    if labels.dtype.kind in "fmM" and not (finite := np.isfinite(labels)).all():
        fault = "NaN or infinity" if labels.dtype.kind == "f" else "NaT"
        Input("y", labels, Home.HOST).origin().refuse(int(finite.argmin()), fault)
    if labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < MOST_CLASSES:
        # The usual labels are counted. Sorting them would be a large part of a GPU's short fit.
        is_used = np.bincount(labels.astype(np.intp, copy=False)) > 0
        codes = (is_used.cumsum() - 1).astype(np.uint16)
        return np.flatnonzero(is_used).astype(labels.dtype), Classes(codes.take(labels))
    names = _distinct(labels)
    if len(names) > MOST_CLASSES:
        raise ValueError(
            f"y has {len(names):,} classes, and the limit is {MOST_CLASSES:,}, since each pair of "
            "them is trained. Check that y holds classes, and not ids or continuous values."
        )
    if labels.dtype.kind not in "biu":
        check_classification_targets(names.repeat(3))  # it warns if most labels are distinct
    return names, Classes(np.searchsorted(names, labels).astype(np.uint16))


def _distinct(labels: np.ndarray) -> np.ndarray:
    try:
        return np.unique(labels)
    except TypeError:
        raise ValueError("y has missing labels, or mixes text and numbers. Mend those.") from None


def check_class_weight(given: Any) -> None:
    if given is None or (isinstance(given, str) and given == "balanced"):
        return
    weights = given.values() if isinstance(given, Mapping) else [None]
    if not all(isinstance(weight, Real) and 0 <= float(weight) < np.inf for weight in weights):
        raise ValueError(
            f"class_weight must be balanced, or map labels to numbers of 0 or more, not {given!r}."
        )


def weights_of(
    rows: Input, names: np.ndarray, classes: Classes, class_weight: Any, sample_weight: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's weight, and each row's with that in it."""
    if isinstance(class_weight, str):
        by_class = len(classes.codes) / (len(names) * classes.sizes)
    else:
        by_class = _named_weights(names, class_weight or {})
    weights = by_class.take(classes.codes)
    if given := as_weights(sample_weight, rows):
        own = to_host(given.in_memory()).astype(float)
        if not (is_valid := (own >= 0) & (own < np.inf)).all():
            given.origin().refuse(int(is_valid.argmin()), "a negative value, NaN or infinity")
        weights *= own
    if (count := int(np.count_nonzero(np.bincount(classes.codes, weights)))) < 2:
        raise ValueError(
            f"y has {count} class{'es' * (count != 1)} with a weight above zero, and SVC needs two "
            "or more."
        )
    return by_class, weights


def _named_weights(names: np.ndarray, given: Mapping[Any, float]) -> np.ndarray:
    """As in scikit-learn, a key may be no class only if every class has one."""
    if (unknown := set(given) - set(names)) and set(names) - set(given):
        raise ValueError(f"class_weight has {min(map(repr, unknown))}, which is no label of y.")
    return np.array([given.get(name, 1) for name in names], float)
