"""An estimator that lists what it has learnt, and is saved, loaded and pickled by those lists."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from distgpu.runtime.dataset import Dataset
from distgpu.runtime.inputs import Home, Input, is_dask
from distgpu.runtime.output import StorageOptions
from distgpu.runtime.results import write_arrays

if TYPE_CHECKING:
    from distgpu.formats.saved import SavedResult


class Fitted(BaseEstimator):
    """The lists name attributes, without their last underscore. One that is None is not saved."""

    saved_kind: ClassVar[str]
    per_row: ClassVar[tuple[str, ...]] = ()
    """Arrays that stay in storage when it is loaded."""
    model_arrays: ClassVar[tuple[str, ...]] = ()
    model_values: ClassVar[tuple[str, ...]] = ()

    _fitted_parameters: dict[str, Any]
    """Those that `fit` used, with its seed and without its checkpoint."""

    def _check_columns(self, X: Any, rows: Any, reset: bool) -> None:
        validate_data(
            self, X if hasattr(X, "columns") else rows, reset=reset, skip_check_array=True
        )

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write one Zarr group, whole or not at all. Dask arrays are then read from there."""
        from distgpu.formats.saved import write_result

        check_is_fitted(self)
        values = self._learnt(*self.model_values, "n_features_in")
        if hasattr(self, "feature_names_in_"):
            values["feature_names"] = self.feature_names_in_.tolist()
        described = self.saved_kind, self._fitted_parameters, values
        with write_result(path, *described, storage_options=storage_options) as writer:
            write_arrays(writer, self._learnt(*self.model_arrays, *self.per_row))
        with suppress(ValueError, FileNotFoundError):  # Another save is replacing it already.
            lazy = (name for name, array in self._learnt(*self.per_row).items() if is_dask(array))
            self.__dict__.update({f"{name}_": _stored(writer.saved, name) for name in lazy})

    @classmethod
    def from_saved(cls, saved: "SavedResult") -> Self:
        model, values = cls(**saved.parameters), dict(saved.values)
        if names := values.pop("feature_names", None):
            values["feature_names_in"] = np.array(names, dtype=object)
        for name in saved.names:
            values[name] = _stored(saved, name) if name in cls.per_row else saved.array(name)
        absent = dict.fromkeys((*cls.per_row, *cls.model_arrays, *cls.model_values))
        model.__dict__.update({f"{name}_": value for name, value in (absent | values).items()})
        model._fitted_parameters = saved.parameters
        return model

    def __getstate__(self) -> dict[str, Any]:
        """A Dask array lives only as long as its cluster or its files, and a pickle may not."""
        state = super().__getstate__()
        lazy = {name: value for name, value in state.items() if is_dask(value)}
        return state | {name: Input(name, a, Home.LAZY).for_pickle() for name, a in lazy.items()}

    def _learnt(self, *names: str) -> dict[str, Any]:
        found = {name: getattr(self, f"{name}_", None) for name in names}
        return {name: value for name, value in found.items() if value is not None}


def _stored(saved: "SavedResult", name: str) -> Any:
    return Dataset(saved.source(name)).to_dask()
