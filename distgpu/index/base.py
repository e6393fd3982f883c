"""The calls that all indexes share. A subclass checks its parameters, and makes `Contents`."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import METRICS
from distgpu.backend.precision import precision_for
from distgpu.checks import Seed, require_choice, require_integer, require_seed, seed_for
from distgpu.distances.knn import require_neighbours
from distgpu.formats.faiss_file import write_faiss
from distgpu.formats.location import Location
from distgpu.index import queries as asking
from distgpu.index.contents import Contents, SearchOptions
from distgpu.index.ids import allowed_ids, ids_for
from distgpu.index.recall import recall_by_effort
from distgpu.runtime.inputs import Input, as_input
from distgpu.runtime.job import Job
from distgpu.runtime.output import Path, StorageOptions, check_output, require_outside
from distgpu.runtime.saving import Saving

if TYPE_CHECKING:
    from distgpu.formats.saved import SavedResult


class Index(BaseEstimator):
    saved_kind: ClassVar[str]
    default_probes: ClassVar[int]

    metric: str
    random_state: Seed
    checkpoint: Path

    n_rows_: int
    n_features_in_: int
    dtype_: np.dtype
    """The type of its distances, to which queries are rounded."""

    _contents: Contents
    _fitted_parameters: dict[str, Any]
    _saved_at: Location | None
    """Where its rows are read from, if they are in storage."""

    def _check(self, shape: tuple[int, ...] | None) -> None:
        """Raise ValueError for a parameter that no rows, or none of this shape, make right."""
        raise NotImplementedError

    def _trained(self, rows: Input, seed: int) -> Contents:
        """Contents that are trained on these rows, and have none of them yet."""
        raise NotImplementedError

    def _restored(self, saved: "SavedResult") -> Contents:
        raise NotImplementedError

    def _protect_sources(self, out: Path, contents: Contents | None, rows: Input | None) -> None:
        """Raise ValueError if `out` would replace rows that the index has, or gets, as codes."""

    def jobs_for_fit(self, X: Any) -> list[Job]:
        """What `fit` would run, for a memory plan. This reads no rows."""
        raise NotImplementedError

    def jobs_for_add(self, X: Any) -> list[Job]:
        """The same for `add`, as far as that is known."""
        return []

    def as_if_fitted(self, X: Any) -> Self:
        """An index that has no rows, but checks and plans as it would after `fit`."""
        index, rows = clone(self), as_input(X, "X")
        index.n_rows_, index.n_features_in_ = rows.shape
        index.dtype_ = precision_for(rows.dtype).dtype
        return index

    def describe(self) -> dict[str, str]:
        """Lines for a summary."""
        metric = self._fitted().metric.name
        return {"rows": f"{self.n_rows_:,} of {self.n_features_in_:,} columns, by {metric}"}

    def fit(
        self, X: Any, ids: Any = None, *, out: Path = None, storage_options: StorageOptions = None
    ) -> Self:
        """`train` and then `add`, on rows of shape (n, d). If it fails, the index is as it was."""
        rows = as_input(X, "X")
        self.check_parameters(rows.shape)
        self._check_out(out, storage_options, None)
        self._protect_sources(out, None, rows)
        given = ids_for(ids, rows)
        return self._add(*self._train(rows), rows, given, out, storage_options)

    def train(self, X: Any) -> Self:
        """Learn from rows of shape (n, d) like those that will be added, and empty the index."""
        rows = as_input(X, "X")
        self.check_parameters(rows.shape)
        return self._set_contents(*self._train(rows), None)

    def add(
        self, X: Any, ids: Any = None, *, out: Path = None, storage_options: StorageOptions = None
    ) -> Self:
        """Add all the rows of `X`, or if that fails none. No saved index is changed.

        Parameters
        ----------
        X : array, Dataset or path of shape (n, d)
        ids : integer array, Dataset or path of shape (n,)
            From 0 to 2**63 - 1. By default a Dataset's own, or else they count on from `n_rows_`.
        out : path or URL
            Where the workers write what `save` would, for an index that outgrows their memory.
        storage_options : dict
            For the file system of `out`, as fsspec takes them.

        Examples
        --------
        >>> from distgpu import IVFFlat
        >>> IVFFlat(1).fit([[0.0], [1.0]]).add([[5.0]], ids=[70]).search([[4.0]], 1)
        (array([[1.]]), array([[70]]))
        """
        rows = self._checked_rows(X, "X")
        self._check_out(out, storage_options, self._saved_at)
        self._protect_sources(out, self._contents, rows)
        given = ids_for(ids, rows)
        return self._add(self._contents, self._fitted_parameters, rows, given, out, storage_options)

    def search(
        self,
        queries: Any,
        k: int,
        n_probes: int | None = None,
        refine: int = 1,
        allow: Any = None,
        *,
        source: Any = None,
        out: Path = None,
        storage_options: StorageOptions = None,
    ) -> tuple[Any, Any]:
        """Find about the `k` nearest rows for each query, best first.

        Parameters
        ----------
        queries : array, Dataset or path of shape (n, d)
        k : int
        n_probes : int
            How many lists to scan, by default 32. For a graph, the beam's width, by default 64.
        refine : int
            Above 1, `IVFPQ` finds `k * refine` rows, and ranks those by their exact distances.
        allow : integer array, Dataset or path
            The only ids that may be found.
        source : array, Dataset or path, or a list with one for each `add`
            The rows that were added, for `refine`, if they are no longer where they were.
        out : path or URL
            Where to save the results, as the Zarr arrays `distances` and `ids` of one group.
        storage_options : dict
            For the file system of `out`.

        Returns
        -------
        distances : float32 or float64 array of shape (n, k)
        ids : int64 array of shape (n, k)
            A short list ends in -1. NumPy for NumPy queries, CuPy for a device array, and Dask
            arrays for the rest or with `out`.

        Examples
        --------
        >>> from distgpu import IVFFlat
        >>> IVFFlat(1).fit([[0.0], [1.0], [5.0]]).search([[4.0]], 2, allow=[0, 1])
        (array([[3., 4.]]), array([[1, 0]]))
        """
        rows = self._checked_rows(queries, "queries")
        options = self.search_options(k, n_probes, refine, source)._replace(
            allow=allowed_ids(allow)
        )
        check_output(out, storage_options)
        if out is None:
            return asking.gathered(self._contents, rows, options)
        _require_elsewhere(out, self._saved_at)
        self._protect_sources(out, self._contents, None)
        return asking.saved(self._contents, rows, options, out, storage_options)

    def evaluate(
        self,
        queries: Any = None,
        k: int = 10,
        n_probes: int | Iterable[int] | None = None,
        refine: int = 1,
        *,
        source: Any = None,
    ) -> dict[int, float]:
        """By `n_probes`, the share of the true `k` nearest that `search` finds.

        Parameters
        ----------
        queries : array, Dataset or path of shape (n, d)
            By default about 1,000 of the rows, none of which counts as its own neighbour. A graph
            takes new points near them instead.
        n_probes : int, or several
            By default a range of powers of two.
        k, refine, source
            As for `search`.

        Examples
        --------
        >>> from distgpu import IVFFlat
        >>> IVFFlat(2).fit([[0.0], [1.0], [9.0], [12.0]]).evaluate([[2.0]], k=4)
        {1: 0.5, 2: 1.0}
        """
        contents, options = self._fitted(), self.search_options(k, None, refine, source)
        if queries is None:
            require_neighbours(k, contents.n_rows - 1, "other rows in the index")
        else:
            queries = to_host(asking.loaded(self._checked_rows(queries, "queries"), contents))
        if n_probes is None:
            n_probes = contents.efforts(options.k)
        given = n_probes if isinstance(n_probes, Iterable) else [n_probes]
        efforts = sorted({self.search_options(k, effort).n_probes for effort in given})

        def search(values: Any, options: SearchOptions) -> Any:
            return asking.found_on_host(contents, as_input(values, "queries"), options)

        return recall_by_effort(contents, queries, options, efforts, search)

    def to_faiss(
        self,
        path: str | os.PathLike[str],
        n_probes: int | None = None,
        *,
        on_disk: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write a file that `faiss.read_index` opens, and that takes raw queries.

        `n_probes` is as for `search`. With `on_disk`, inverted lists go to a second file beside
        it, which Faiss maps. By default they do if they take over half of the free memory.
        """
        contents, effort = self._fitted(), self._probes(n_probes)
        if on_disk not in (None, True, False):
            raise ValueError(f"on_disk must be true, false or None, not {on_disk!r}.")
        target = Location.of(path, storage_options)
        _require_elsewhere(path, self._saved_at)
        self._protect_sources(path, contents, None)
        write_faiss(target, partial(contents.as_faiss, n_probes=effort, on_disk=on_disk))

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write one Zarr group, whole or not at all."""
        self._protect_sources(path, self._fitted(), None)
        saving = Saving(path, storage_options, self.saved_kind, self._fitted_parameters)
        saved = saving.write(*self._contents.stored())
        if self._saved_at and self._saved_at.holds(Location.of(path)):
            # What it read its rows from has just been replaced.
            with suppress(ValueError, FileNotFoundError):
                self._contents = self._restored(saved)

    @classmethod
    def from_saved(cls, saved: "SavedResult") -> Self:
        index = cls(**saved.parameters)
        return index._set_contents(index._restored(saved), saved.parameters, saved.location)

    def check_parameters(self, shape: tuple[int, ...] | None = None) -> None:
        require_choice("metric", self.metric, METRICS)
        require_seed(self.random_state)
        self._check(shape)

    def search_options(
        self, k: int, n_probes: int | None, refine: int = 1, source: Any = None
    ) -> SearchOptions:
        """A search's parameters, checked."""
        if not (n_rows := self.n_rows_):
            raise ValueError("This index is trained, and has no rows yet. Call add first.")
        require_neighbours(k, n_rows, "rows in the index")
        require_integer("refine", refine, 1)
        if source is not None:
            parts = source if _is_list_of_inputs(source) else [source]
            source = [as_input(part, "source") for part in parts]
        return SearchOptions(int(k), self._probes(n_probes), int(refine), None, source)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_contents")

    def __copy__(self) -> Self:
        """Contents never change, so copies share them."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "_contents" not in state:
            return state
        return state | {"_contents": self._contents.portable(), "_saved_at": None}

    def _train(self, rows: Input) -> tuple[Contents, dict[str, Any]]:
        parameters = self.get_params(deep=False) | {"random_state": seed_for(self.random_state)}
        del parameters["checkpoint"]
        return self._trained(rows, parameters["random_state"]), parameters

    def _add(
        self,
        contents: Contents,
        parameters: dict[str, Any],
        rows: Input,
        ids: Input | None,
        out: Path,
        storage_options: StorageOptions,
    ) -> Self:
        saving, saved_at = None, self._saved_at if contents.n_rows else None
        if out is not None:
            saving = Saving(out, storage_options, self.saved_kind, parameters)
            saved_at = Location.of(out, storage_options)
        contents = contents.added(rows, ids, self.checkpoint, saving)
        return self._set_contents(contents, parameters, saved_at)

    def _set_contents(
        self, contents: Contents, parameters: dict[str, Any], saved_at: Location | None
    ) -> Self:
        self._contents, self._fitted_parameters, self._saved_at = contents, parameters, saved_at
        self.n_features_in_, self.n_rows_ = contents.width, contents.n_rows
        self.dtype_ = contents.precision.dtype
        return self

    def _fitted(self) -> Contents:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit or train.")
        return self._contents

    def _checked_rows(self, data: Any, name: str) -> Input:
        width, rows = self._fitted().width, as_input(data, name)
        if rows.shape[1] != width:
            raise ValueError(f"{name} has {rows.shape[1]} columns, but the index takes {width}.")
        return rows

    def _probes(self, n_probes: int | None) -> int:
        if n_probes is None:
            return self.default_probes
        require_integer("n_probes", n_probes, 1)
        return int(n_probes)

    def _check_out(
        self, out: Path, storage_options: StorageOptions, saved_at: Location | None
    ) -> None:
        check_output(out, storage_options)
        require_outside(out, self.checkpoint)
        if out is not None:
            _require_elsewhere(out, saved_at)


def _require_elsewhere(out: str | os.PathLike[str], saved_at: Location | None) -> None:
    if saved_at and saved_at.holds(Location.of(out)):
        raise ValueError(
            f"This index is read from {saved_at}, and writing {Location.of(out)} would alter "
            "that. Give another path."
        )


def _is_list_of_inputs(source: Any) -> bool:
    """Such a list starts with a path or a matrix, where a nested list starts with a row."""
    if not (isinstance(source, list | tuple) and source):
        return False
    if isinstance(first := source[0], list | tuple):
        return bool(first) and hasattr(first[0], "__len__")
    return isinstance(first, str | os.PathLike) or len(getattr(first, "shape", ())) >= 2
