"""What the two spectral estimators share: their checks, and the job that embeds a graph."""

import math
import warnings
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from distgpu.checks import Seed, is_number, require_choice, require_integer, require_seed, seed_for
from distgpu.distances.choices import distance_for
from distgpu.neighbors.given import FittedToGraph, Given
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import checkpoint_for
from distgpu.runtime.output import Path
from distgpu.runtime.shelved_jobs import run_shelved
from distgpu.spectral.embed import Options, Spectrum
from distgpu.spectral.inputs import AFFINITIES, gamma_for, given_for, planned_source, source_for
from distgpu.spectral.jobs import Spec, embed_table, spectral_job
from distgpu.spectral.labels import Sample
from distgpu.spectral.sources import Source

USUAL_TOLERANCE, MOST_VECTORS = 1e-3, 4096
SOLVERS = "arpack", "lobpcg", "amg"


class Embedded(NamedTuple):
    spectrum: Spectrum
    sample: Sample | None
    embedding: Any
    groups: Any
    parameters: dict[str, Any]
    """With the seed that was used."""


class Spectral(FittedToGraph):
    model_arrays = "eigenvalues", "residuals"
    model_values = "n_connected_components", "n_iter", "converged"
    dropped: ClassVar[int]
    """How many of the first eigenvectors it leaves out."""

    affinity: str
    metric: str
    n_neighbors: int | None
    gamma: float | None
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
        if self.affinity == "rbf":
            gamma_for(self.gamma, 1)
        if self.eigen_solver is not None:
            require_choice("eigen_solver", self.eigen_solver, SOLVERS)
        tol: Any = self.eigen_tol
        if tol != "auto" and not (is_number(tol) and 0 <= tol < 1):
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
        given = given_for(X, self.affinity)
        self.check_parameters(given.rows.shape[0])
        return given

    def jobs_for_fit(self, X: Any) -> list[Job]:
        """The graph's job, if any, and the eigensolver's, for a memory plan. This reads no rows."""
        given, parameters = self._checked(X), self.get_params(deep=False)
        source = planned_source(given, parameters)
        searches = self.affinity == "nearest_neighbors"
        jobs = given.jobs(source.rows.shape[1], self.metric) if searches else []
        return [*jobs, spectral_job(source, self._spec(source, 0))]

    def _sizes(self, n_rows: int) -> tuple[int, int]:
        """How many columns the embedding has, and how many of its rows are to be sampled."""
        raise NotImplementedError

    def _spec(self, source: Source, seed: int) -> Spec:
        width, sample_size = self._sizes(source.rows.shape[0])
        tolerance = USUAL_TOLERANCE if self.eigen_tol == "auto" else float(self.eigen_tol)
        options = Options(int(width) + self.dropped, tolerance, seed)
        return Spec(source.affinity, options, self.dropped, sample_size)

    def _embed(self, given: Given) -> Embedded:
        parameters = self.get_params(deep=False) | {"random_state": seed_for(self.random_state)}
        source = source_for(given, parameters, folder := parameters.pop("checkpoint"))
        job = spectral_job(source, spec := self._spec(source, parameters["random_state"]))
        checkpoint = checkpoint_for(folder, job, source.identity | vars(spec.options))
        (spectrum, sample), (embedding, groups) = run_shelved(
            job, embed_table, spec, checkpoint=checkpoint
        )
        return Embedded(spectrum, sample, embedding, groups, parameters)

    def _keep(self, given: Given, embedded: Embedded) -> None:
        self._note_columns(given)
        values, residuals, n_components, self.n_iter_, self.converged_ = embedded.spectrum
        self.n_connected_components_ = n_components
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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.affinity != "rbf"
        tags.input_tags.pairwise = str(self.affinity).startswith("precomputed")
        return tags
