"""`IVFFlat` and `IVFPQ`: their parameters, and the defaults that a shape gives them."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from distgpu.backend.arrays import placeholder
from distgpu.backend.metrics import METRICS
from distgpu.backend.precision import precision_for
from distgpu.checks import Seed, checked_share, require_flag, require_integer
from distgpu.formats.location import Location
from distgpu.index.base import Index
from distgpu.index.contents import Contents
from distgpu.index.ivf.jobs import filling_job, training_job
from distgpu.index.ivf.lists import Lists
from distgpu.index.ivf.quantizer import Quantizer
from distgpu.index.ivf.sources import require_spared, whereabouts_of
from distgpu.index.ivf.storing import read_lists
from distgpu.index.ivf.training import Design, train
from distgpu.runtime.inputs import Input, as_input
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import checkpoint_for, run
from distgpu.runtime.output import Path
from distgpu.runtime.sampling import Sample, copied_bytes, sampled

if TYPE_CHECKING:
    from distgpu.formats.saved import SavedResult

MOST_LISTS, MOST_SUBSPACES, MOST_ROTATED = 1 << 20, 1 << 14, 1 << 13
MOST_UNGROUPED, LISTS_A_GROUP = 1 << 15, 1 << 11
"""With more lists than the first, k-means in groups saves more than its many small fits cost."""
USUAL_FRACTION, USUAL_ROWS_A_LIST, LEAST_ROWS_A_LIST = 0.1, (64, 256), 8
"""With fewer than the least, a sampled row is much nearer to its centre than other rows are."""
ROWS_A_WORD, RESIDUAL_VALUES = (32, 256), 1 << 25
SPREAD_ROWS = 1024


class _Inverted(Index):
    default_probes = 32
    n_lists: int | None
    train_fraction: float | None
    max_iter: int
    _contents: Lists

    @property
    def cluster_centers_(self) -> np.ndarray:
        return self._lists().quantizer.centres

    @property
    def n_lists_(self) -> int:
        return len(self.cluster_centers_)

    @property
    def list_sizes_(self) -> np.ndarray:
        return self._lists().sizes[: self.n_lists_]

    def jobs_for_fit(self, X: Any) -> list[Job]:
        rows = as_input(X, "X")
        design, size = self._design(rows.shape, 0)
        training = self._training_job(rows, design, size)
        return [training, filling_job(self._untrained(rows, design), rows, None)]

    def jobs_for_add(self, X: Any) -> list[Job]:
        return [filling_job(self._lists().quantizer, as_input(X, "X"), None)]

    def as_if_fitted(self, X: Any) -> Self:
        index, rows = super().as_if_fitted(X), as_input(X, "X")
        index._contents = Lists(self._untrained(rows, self._design(rows.shape, 0)[0]))
        return index

    def describe(self) -> dict[str, str]:
        sizes, quantizer = self.list_sizes_, self._contents.quantizer
        lines = super().describe()
        lines["lists"] = (
            f"{len(sizes):,}: smallest {sizes.min():,}, median {int(np.median(sizes)):,}, largest "
            f"{sizes.max():,} ({sizes.max() / max(sizes.mean(), 1):.1f} times the mean)"
        )
        if quantizer.words is not None:
            size = quantizer.code_type(quantizer.centres.dtype).itemsize
            lines["codes"] = f"{size:,} bytes a row, in {quantizer.subspaces:,} subspaces"
        return lines

    def _lists(self) -> Lists:
        self._fitted()
        return self._contents

    def _check(self, shape: tuple[int, ...] | None) -> None:
        require_integer("max_iter", self.max_iter, 1)
        if self.train_fraction is not None:
            checked_share("train_fraction", self.train_fraction)
        if self.n_lists is not None:
            require_integer("n_lists", self.n_lists, 1, MOST_LISTS)
            if shape and self.n_lists > shape[0]:
                raise ValueError(
                    f"n_lists={self.n_lists:,} is more than the {shape[0]:,} rows of X. Ask for "
                    "fewer lists, or leave n_lists out."
                )

    def _coding(self, design: Design, shape: tuple[int, ...]) -> Design:
        return design

    def _design(self, shape: tuple[int, ...], seed: int) -> tuple[Design, int]:
        """What to train on rows of this shape, and how many of them to sample."""
        n_rows, (fewest, most) = shape[0], USUAL_ROWS_A_LIST
        n_lists = int(
            self.n_lists or max(1, min(2 * math.isqrt(n_rows), n_rows // fewest, MOST_LISTS))
        )
        groups = 1 if n_lists <= MOST_UNGROUPED else math.ceil(n_lists / LISTS_A_GROUP)
        metric, residuals = METRICS[self.metric], min(n_rows, SPREAD_ROWS)
        design = self._coding(
            Design(metric, n_lists, int(self.max_iter), seed, groups, residuals), shape
        )
        size = math.ceil(n_rows * (self.train_fraction or USUAL_FRACTION))
        if self.train_fraction is None:
            size = min(max(size, fewest * n_lists), most * n_lists)
        return design, min(n_rows, max(size, LEAST_ROWS_A_LIST * n_lists, design.residuals))

    def _training_job(self, rows: Input, design: Design, size: int) -> Job:
        sample = sampled(rows, Sample(rows.shape[0], size, design.seed))
        return training_job(sample, design, copied_bytes(rows, size))

    def _untrained(self, rows: Input, design: Design) -> Quantizer:
        """A quantizer of the shapes that training would give, for a memory plan."""
        width, real = rows.shape[1], precision_for(rows.dtype).dtype
        centres = placeholder((design.n_lists, width), real)
        words = placeholder((1 << design.bits, width), real) if design.subspaces else None
        rotation = placeholder((width, width), real) if design.rotates else None
        return Quantizer(design.metric, centres, 1, words, design.subspaces, rotation)

    def _trained(self, rows: Input, seed: int) -> Lists:
        design, size = self._design(rows.shape, seed)
        job = self._training_job(rows, design, size)
        checkpoint = checkpoint_for(self.checkpoint, job, vars(design) | {"metric": self.metric})
        return Lists(run(job, train, design, checkpoint=checkpoint)[0])

    def _restored(self, saved: "SavedResult") -> Lists:
        lists = Lists(*read_lists(saved))
        # Rows in memory are not saved, and need not be forgotten.
        return (
            replace(lists, sources=self._contents.sources) if hasattr(self, "_contents") else lists
        )


class IVFFlat(_Inverted):
    """An index that keeps each row whole, in the list of its nearest centre.

    Its distances are exact, and it misses only rows in lists that a search does not probe.

    Parameters
    ----------
    n_lists : int
        Up to 1,048,576. By default about twice the root of the number of rows.
    metric : {"euclidean", "sqeuclidean", "cosine", "inner_product"}
    random_state : int, numpy.random.RandomState or None
    train_fraction : float
        The share of the rows that training samples. By default a tenth, but from 64 to 256 rows
        for each list.
    max_iter : int
        The most rounds of k-means.
    checkpoint : path or URL
        A folder from which a killed `fit`, `train` or `add` goes on.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_lists_, d)
    list_sizes_ : ndarray of shape (n_lists_,)
    n_lists_, n_rows_, n_features_in_ : int

    Examples
    --------
    >>> index = IVFFlat(2).fit([[0.0], [1.0], [9.0], [12.0]], ids=[10, 11, 12, 13])
    >>> index.search([[10.0]], 3, n_probes=1)
    (array([[ 1.,  2., inf]]), array([[12, 13, -1]]))
    """

    saved_kind = "ivf_flat"

    def __init__(
        self,
        n_lists: int | None = None,
        metric: str = "euclidean",
        random_state: Seed = 0,
        *,
        train_fraction: float | None = None,
        max_iter: int = 20,
        checkpoint: Path = None,
    ) -> None:
        self.n_lists = n_lists
        self.metric = metric
        self.random_state = random_state
        self.train_fraction = train_fraction
        self.max_iter = max_iter
        self.checkpoint = checkpoint


class IVFPQ(_Inverted):
    """An index that keeps each row as a short code, in the list of its nearest centre.

    The code has, for each of `pq_dim` runs of columns, the word that is nearest to what the centre
    leaves. A search's distances are to the rows that the codes stand for.

    Parameters
    ----------
    n_lists, metric, random_state, train_fraction, max_iter, checkpoint
        As for `IVFFlat`.
    pq_dim : int
        Any number up to the width. By default half of the width, up to 64, or else a quarter.
    pq_bits : int
        From 4 to 8. A row takes `pq_dim * pq_bits` bits, and 8 bytes for its id.
    opq : bool
        Learn a rotation that suits the codes. It helps most where the columns' variances differ,
        or columns that are far apart go together.

    Attributes
    ----------
    cluster_centers_, list_sizes_, n_lists_, n_rows_, n_features_in_
        As for `IVFFlat`. With `opq`, the centres are rotated.
    pq_dim_ : int
    codebooks_ : ndarray of shape (2 ** pq_bits, d)
        Row i has word i of every subspace, each in that subspace's columns.
    rotation_ : ndarray of shape (d, d), or None
        A row `x` is coded as `rotation_ @ x`.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(1000, 8))
    >>> distances, ids = IVFPQ(8, pq_dim=4).fit(X).search(X[:3], 1, refine=4)
    >>> distances.ravel().tolist(), ids.ravel().tolist()
    ([0.0, 0.0, 0.0], [0, 1, 2])
    """

    saved_kind = "ivf_pq"

    def __init__(
        self,
        n_lists: int | None = None,
        pq_dim: int | None = None,
        pq_bits: int = 8,
        metric: str = "euclidean",
        random_state: Seed = 0,
        *,
        opq: bool = False,
        train_fraction: float | None = None,
        max_iter: int = 20,
        checkpoint: Path = None,
    ) -> None:
        self.n_lists = n_lists
        self.pq_dim = pq_dim
        self.pq_bits = pq_bits
        self.metric = metric
        self.random_state = random_state
        self.opq = opq
        self.train_fraction = train_fraction
        self.max_iter = max_iter
        self.checkpoint = checkpoint

    @property
    def pq_dim_(self) -> int:
        return self._lists().quantizer.subspaces

    @property
    def codebooks_(self) -> np.ndarray | None:
        return self._lists().quantizer.words

    @property
    def rotation_(self) -> np.ndarray | None:
        return self._lists().quantizer.rotation

    def _protect_sources(self, out: Path, contents: Contents | None, rows: Input | None) -> None:
        if out is not None:
            earlier = contents.sources if isinstance(contents, Lists) else ()
            places = [*(source.whereabouts for source in earlier), rows and whereabouts_of(rows)]
            require_spared(Location.of(out), places)

    def _check(self, shape: tuple[int, ...] | None) -> None:
        require_integer("pq_bits", self.pq_bits, 4, 8)
        require_flag("opq", self.opq)
        if shape and shape[0] < (n_words := 1 << int(self.pq_bits)):
            raise ValueError(
                f"With pq_bits={self.pq_bits}, IVFPQ needs at least {n_words} rows to learn from, "
                f"and X has {shape[0]}. Use IVFFlat, which suits so few rows."
            )
        if self.pq_dim is not None:
            require_integer("pq_dim", self.pq_dim, 1, MOST_SUBSPACES)
            if shape and self.pq_dim > shape[1]:
                raise ValueError(
                    f"pq_dim={self.pq_dim} is more than the {shape[1]} columns of X. A code needs "
                    "a column or more."
                )
        if self.opq and shape and shape[1] > MOST_ROTATED:
            raise ValueError(f"opq takes up to {MOST_ROTATED:,} columns, and X has {shape[1]:,}.")
        super()._check(shape)

    def _coding(self, design: Design, shape: tuple[int, ...]) -> Design:
        (n_rows, width), bits, (fewest, most) = shape, int(self.pq_bits), ROWS_A_WORD
        usual = max(math.ceil(width / 4), min(math.ceil(width / 2), 64), min(width, 16))
        # A rotation has far more to learn than a few words.
        n_words = 256 if self.opq else 1 << bits
        residuals = min(
            n_rows, max(fewest * n_words, min(most * n_words, RESIDUAL_VALUES // width))
        )
        subspaces, rotates = int(self.pq_dim or usual), bool(self.opq)
        return replace(design, residuals=residuals, subspaces=subspaces, bits=bits, rotates=rotates)
