"""What the two spectral estimators share: checks, the embedding and saving."""

import math
import os
import warnings
from contextlib import suppress
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from distgpu.distances.choices import distance_for, require_choice
from distgpu.kmeans.parameters import Seed, require_integer, require_seed, seed_for
from distgpu.neighbors.graph import USUAL_RECALL, graph_request
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.inputs import Home, Input, is_dask
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import checkpoint_for
from distgpu.runtime.output import Path, StorageOptions
from distgpu.runtime.results import write_arrays
from distgpu.runtime.shelved_jobs import run_shelved
from distgpu.spectral.embed import Spectrum, Wish
from distgpu.spectral.inputs import AFFINITIES, Given, planned_source, source_for
from distgpu.spectral.jobs import Order, embed_table, spectral_job
from distgpu.spectral.labels import Sample
from distgpu.spectral.sources import Source

if TYPE_CHECKING:
    from distgpu.formats.saved import SavedResult

USUAL_TOLERANCE, MOST_VECTORS = 1e-3, 4096
SOLVERS = "arpack", "lobpcg", "amg"
VALUES = "n_connected_components", "n_iter", "converged"


class Embedded(NamedTuple):
    spectrum: Spectrum
    sample: Sample | None
    embedding: Any
    groups: Any
    parameters: dict[str, Any]
    """With the seed that was used."""


class Spectral(BaseEstimator):
    saved_kind: ClassVar[str]
    per_row: ClassVar[tuple[str, ...]]
    dropped: ClassVar[int]
    """How many of the first eigenvectors it leaves out."""

    affinity: str
    metric: str
    n_neighbors: int | None
    eigen_solver: str | None
    eigen_tol: float | str
    random_state: Seed
    checkpoint: Path

    embedding_: Any
    eigenvalues_: np.ndarray
    residuals_: np.ndarray

    def check_parameters(self, n_rows: int | None = None) -> None:
        """Raise ValueError now for a parameter that no data, or none so long, could make right."""
        require_choice("affinity", self.affinity, AFFINITIES)
        distance_for(self.metric, 2)
        require_seed(self.random_state)
        if self.n_neighbors is not None:
            require_integer("n_neighbors", self.n_neighbors, 2)
        if self.eigen_solver is not None:
            require_choice("eigen_solver", self.eigen_solver, SOLVERS)
        tol: Any = self.eigen_tol
        if tol != "auto" and (
            isinstance(tol, bool) or not (isinstance(tol, Real) and 0 <= float(tol) < 1)
        ):
            raise ValueError(f"eigen_tol must be auto, or a number from 0 to under 1, not {tol!r}.")

    def _require_count(self, name: str, count: Any, n_rows: int | None) -> None:
        require_integer(name, count, 1, MOST_VECTORS)
        if (needed := count + self.dropped) > (n_rows or math.inf):
            raise ValueError(
                f"{name}={count} needs at least {needed} rows, and X has n_samples={n_rows}. Ask "
                "for fewer."
            )

    def _checked(self, X: Any) -> Given:
        self.check_parameters()
        given = Given.of(X, self.affinity)
        self.check_parameters(given.rows.shape[0])
        return given

    def jobs_for_fit(self, X: Any) -> list[Job]:
        """The graph's job, if any, and the eigensolver's, for a memory plan. This reads no rows."""
        given, parameters = self._checked(X), self.get_params(deep=False)
        source = planned_source(given, parameters)
        jobs = [spectral_job(source, self._order(source, 0))]
        if (
            self.affinity == "nearest_neighbors"
            and isinstance(given.rows, Input)
            and not given.graph
        ):
            asked = source.rows.shape[1], self.metric, "auto", 0, USUAL_RECALL, 2
            jobs.insert(0, graph_request(given.rows.data, *asked).job)
        return jobs

    def _sizes(self, n_rows: int) -> tuple[int, int]:
        """How many columns the embedding has, and how many of its rows are to be sampled."""
        raise NotImplementedError

    def _order(self, source: Source, seed: int) -> Order:
        width, sample_size = self._sizes(source.rows.shape[0])
        tolerance = USUAL_TOLERANCE if self.eigen_tol == "auto" else float(self.eigen_tol)
        wish = Wish(int(width) + self.dropped, tolerance, seed)
        return Order(source.affinity, wish, self.dropped, sample_size)

    def _embed(self, X: Any, given: Given) -> Embedded:
        parameters = self.get_params(deep=False) | {"random_state": seed_for(self.random_state)}
        source = source_for(X, given, parameters, folder := parameters.pop("checkpoint"))
        job = spectral_job(source, order := self._order(source, parameters["random_state"]))
        checkpoint = checkpoint_for(folder, job, source.identity | vars(order.wish))
        (spectrum, sample), (embedding, groups) = run_shelved(
            job, embed_table, order, checkpoint=checkpoint
        )
        return Embedded(spectrum, sample, embedding, groups, parameters)

    def _become(self, X: Any, given: Given, embedded: Embedded) -> Self:
        if not given.graph:
            named = X if hasattr(X, "columns") else given.rows
            validate_data(self, named, reset=True, skip_check_array=True)
        values, residuals, self.n_connected_components_, self.n_iter_, self.converged_ = (
            embedded.spectrum
        )
        self.eigenvalues_, self.residuals_ = values[self.dropped :], residuals[self.dropped :]
        self.embedding_, self._fitted_parameters = embedded.embedding, embedded.parameters
        if not self.converged_:
            warnings.warn(
                f"The eigenvectors did not converge in {self.n_iter_} rounds: a residual is "
                f"{residuals.max():.1e}, beside eigenvalues of up to {values.max():.1e}. Link more "
                "rows, by a higher n_neighbors or a lower gamma, or raise eigen_tol.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write one Zarr group, whole or not at all. Dask arrays are then read from there."""
        from distgpu.formats.saved import write_result

        check_is_fitted(self)
        values = {name: getattr(self, f"{name}_") for name in VALUES}
        names = "eigenvalues", "residuals", *self.per_row
        described = self.saved_kind, self._fitted_parameters, values
        with write_result(path, *described, storage_options=storage_options) as writer:
            write_arrays(writer, {name: getattr(self, f"{name}_") for name in names})
        if is_dask(self.embedding_):
            with suppress(ValueError, FileNotFoundError):  # Another save is replacing it already.
                self.__dict__.update(self._rows_of(writer.saved))

    @classmethod
    def from_saved(cls, saved: "SavedResult") -> Self:
        model = cls(**saved.parameters)
        model.__dict__.update(
            {f"{name}_": saved.values[name] for name in VALUES}, **cls._rows_of(saved)
        )
        model.eigenvalues_, model.residuals_ = map(saved.array, ("eigenvalues", "residuals"))
        model._fitted_parameters = saved.parameters
        return model

    @classmethod
    def _rows_of(cls, saved: "SavedResult") -> dict[str, Any]:
        return {f"{name}_": Dataset(saved.source(name)).to_dask() for name in cls.per_row}

    def __getstate__(self) -> dict[str, Any]:
        """A Dask array lives only as long as its cluster or its files, and a pickle may not."""
        state = super().__getstate__()
        lazy = {name: value for name, value in state.items() if is_dask(value)}
        return state | {name: Input(name, a, Home.LAZY).in_memory() for name, a in lazy.items()}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.affinity != "rbf"
        tags.input_tags.pairwise = str(self.affinity).startswith("precomputed")
        return tags
