"""How models and per-row results are saved, loaded and pickled."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from distgpu.runtime.inputs import Home, Input, is_dask
from distgpu.runtime.output import StorageOptions
from distgpu.runtime.saving import Saving, reopened, stored_rows

if TYPE_CHECKING:
    from distgpu.formats.saved import SavedResult


def computed(state: dict[str, Any]) -> dict[str, Any]:
    """A Dask array lives only as long as its cluster or its files, and a pickle may not."""
    lazy = {name: value for name, value in state.items() if is_dask(value)}
    return state | {name: Input(name, a, Home.LAZY).for_pickle() for name, a in lazy.items()}


def storable_type(dtype: np.dtype) -> np.dtype:
    """Zarr has no bfloat16, and float32 holds it exactly."""
    return np.dtype(np.float32) if dtype.name == "bfloat16" else dtype


class Fitted(BaseEstimator):
    """An estimator that lists what it has learnt, and is saved and loaded by those lists.

    They name attributes, without their last underscore. One that is None is not saved.
    """

    saved_kind: ClassVar[str]
    per_row: ClassVar[tuple[str, ...]] = ()
    """Arrays that stay in storage when it is loaded."""
    model_arrays: ClassVar[tuple[str, ...]] = ()
    model_values: ClassVar[tuple[str, ...]] = ()

    _fitted_parameters: dict[str, Any]
    """Those that `fit` used, with its seed and without its checkpoint."""

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write one Zarr group, whole or not at all. Dask arrays are then read from there."""
        check_is_fitted(self)
        parameters, values, arrays = self._to_save()
        saved = Saving(path, storage_options, self.saved_kind, parameters).write(values, arrays)
        self._learn(reopened(saved, self._learnt(*self.per_row)))

    @classmethod
    def from_saved(cls, saved: "SavedResult") -> Self:
        model, values = cls(**saved.parameters), dict(saved.values)
        if names := values.pop("feature_names", None):
            values["feature_names_in"] = np.array(names, dtype=object)
        for name in saved.names:
            values[name] = stored_rows(saved, name) if name in cls.per_row else saved.array(name)
        model._learn(dict.fromkeys((*cls.per_row, *cls.model_arrays, *cls.model_values)) | values)
        model._fitted_parameters = saved.parameters
        return model

    def __getstate__(self) -> dict[str, Any]:
        return computed(super().__getstate__())

    def _to_save(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """The parameters, the values and the arrays, in new dictionaries."""
        values = self._learnt(*self.model_values, "n_features_in")
        if hasattr(self, "feature_names_in_"):
            values["feature_names"] = self.feature_names_in_.tolist()
        arrays = self._learnt(*self.model_arrays, *self.per_row)
        return dict(self._fitted_parameters), values, arrays

    def _learnt(self, *names: str) -> dict[str, Any]:
        found = {name: getattr(self, f"{name}_", None) for name in names}
        return {name: value for name, value in found.items() if value is not None}

    def _learn(self, learnt: Mapping[str, Any]) -> None:
        self.__dict__.update({f"{name}_": value for name, value in learnt.items()})

    def _check_columns(self, X: Any, rows: Any, reset: bool) -> None:
        validate_data(
            self, X if hasattr(X, "columns") else rows, reset=reset, skip_check_array=True
        )
