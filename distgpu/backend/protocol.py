"""The block operations that a backend provides. The CPU's are the readable definitions."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from distgpu.backend.footprint import Footprint, Searching
from distgpu.backend.inverted import Codebooks, Inverted
from distgpu.backend.links import Links
from distgpu.backend.lists import Lists, Standing
from distgpu.backend.metrics import Finish, Metric, Terms
from distgpu.backend.precision import Precision
from distgpu.backend.selection import Neighbours
from distgpu.backend.sparse import SparseRows

if TYPE_CHECKING:
    from distgpu.backend import density, svm, tsne, umap

Array: TypeAlias = Any
"""A NumPy array on the CPU backend, and a CuPy array on the GPU backend."""

Moves: TypeAlias = Any
"""Rows that left or joined clusters, in the backend's own form."""

Read: TypeAlias = Callable[[int, int, np.ndarray], None]
"""Fills a host array with the rows from a start to a stop."""

cpu_threads: ContextVar[int | None] = ContextVar("cpu_threads", default=None)
"""How many threads the CPU backend may use. With None, as many as BLAS would."""

pulse: ContextVar[Callable[[], None]] = ContextVar("pulse", default=lambda: None)
"""Long work calls this now and then. It raises if the job has been stopped."""

DIGEST_FACTORS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
"""SplitMix64's: the first spreads a value's position, and the others mix."""

MOVE_LABEL_SHIFT = 41
"""A move is one int64: label << 41 | row << 1 | 1 if the row leaves that cluster."""

THIN = 24
"""Against so few rows, summing terms takes little longer than reading the others once."""

MAX_CLUSTERS = 1 << (63 - MOVE_LABEL_SHIFT)

COLUMN_STEP = 4
"""A GPU reads so many columns of a block of vectors at once."""


class NonFiniteError(ValueError):
    """An operation met NaN or infinity. Its caller knows where the rows came from."""


class Rows(NamedTuple):
    """Rows as a metric sees them."""

    values: Array
    precision: Precision
    units: Array | None = None
    """Two factors a row that scale it to length 1, the second 0 for an all-zero row."""

    def take(self, ids: Array) -> "Rows":
        units = None if self.units is None else self.units[ids]
        return Rows(self.values[ids], self.precision, units)

    def dense(self) -> Array:
        values = self.values.astype(self.precision.dtype, copy=False)
        return values if self.units is None else values * self.units[:, :1] * self.units[:, 1:]


class Csr(NamedTuple):
    """Each row's entries lie between two int64 offsets, and have int32 columns."""

    offsets: Array
    columns: Array
    weights: Array


class Drift(NamedTuple):
    """How far centres have moved since a tracker last saw them, as Euclidean distances."""

    distances: Array
    movers: Array
    """The ids of the centres that moved most. They are scored again; the rest are bounded."""
    rest: Array
    """The longest distance among the rest, in an array of one."""


class Tracker(Protocol):
    """Follows each row's nearest centre as centres move, skipping rows that provably stay."""

    skips_rows: bool
    """If not, there are too few rows for that to pay, and it has no use for a drift."""

    def assign(self, centres: Rows, drift: Drift | None) -> Array:
        """Return the labels that `nearest` would, as a new array. No drift, no skipping."""


class Backend(Protocol):
    """Labels are int32 and row ids int64. Arrays are C-contiguous, on the backend's device."""

    @property
    def xp(self) -> ModuleType:
        """NumPy or CuPy, for the array code that is written once."""

    @property
    def density(self) -> "density.Operations": ...

    @property
    def svm(self) -> "svm.Operations": ...

    @property
    def tsne(self) -> "tsne.Operations": ...

    @property
    def umap(self) -> "umap.Operations": ...

    def device_name(self) -> str: ...

    def device_id(self) -> str:
        """The same in all the processes of one machine that share this device."""

    def free_memory(self) -> int:
        """The bytes that can still be allocated, a pool's free space included."""

    def release_memory(self) -> None:
        """Give a pool's free space back to other processes."""

    def is_out_of_memory(self, error: BaseException) -> bool: ...

    def footprint(self, searching: Searching) -> Footprint: ...

    def asarray(self, array: Any) -> Array:
        """Bring a host or device array here, copying only if need be."""

    def settle(self) -> None:
        """Wait for the work that this thread has started.

        `fill`, `upload` and `download` run beside any such work, and from any thread. So their
        device array must have settled.
        """

    def fill(
        self, out: Array, pieces: Sequence[tuple[int, int]], read: Read, readers: Executor
    ) -> None:
        """Read consecutive ranges of rows, side by side, into `out`."""

    def upload(self, out: Array, array: np.ndarray) -> None:
        """Copy a pinned array into `out`."""

    def download(self, array: Array) -> np.ndarray:
        """An array on the host, to be read before it changes."""

    def pinned(self, array: np.ndarray) -> AbstractContextManager[bool]:
        """Lock a contiguous array in host memory for a block of code, and say if that worked."""

    def digest(self, values: Array, first: int) -> int:
        """A 64-bit hash of each value's bits and position, summed. Positions count from `first`."""

    def digest_runs(self, values: Array, first: int, step: int) -> np.ndarray:
        """The same as uint64, for each run of `step` positions from 0 that these values reach."""

    def find_non_finite(self, values: Array) -> int | None:
        """The flat position of the first NaN or infinity."""

    def prepare(self, values: Array, metric: Metric, precision: Precision) -> Rows: ...

    def pair_distances(
        self,
        rows: Rows,
        centres: Rows,
        labels: Array | None,
        metric: Metric,
        order: Array | None = None,
    ) -> Array:
        """The reference distance from row `order[i]` to centre `labels[i]`. None stands for i."""

    def matrix(self, rows: Rows, centres: Rows, metric: Metric) -> Array:
        """The reference distance from every row to every centre."""

    def pairwise(self, rows: Rows, others: Rows, metric: Metric, finish: Finish | None) -> Array:
        """As `matrix`, by a matrix product, and so only within the bounds of docs/accuracy.md.

        An entry's bits depend on its row and on `others`, and never on the rest of `rows`.
        Like `nearest` and `top_k`, it raises `NonFiniteError` if either side calls for that.
        """

    def sum_terms(self, rows: Rows, others: Rows, terms: Terms) -> Array:
        """The distance from every row to every other. An entry's bits depend on its pair alone.

        With up to `THIN` rows on a side, it raises `NonFiniteError` as `pairwise` does.
        """

    def sparse_terms(
        self, rows: SparseRows, others: SparseRows, terms: Terms, finish: Finish | None
    ) -> Array:
        """As `sum_terms`, in the type of the values. Only a plain sum counts the rows' fills.

        If both sides have means, the sum is of squared gaps, and those of the means are taken out.
        """

    def nearest(
        self, rows: Rows, centres: Rows, metric: Metric, method: str
    ) -> tuple[Array, Array]:
        """Each row's best reference distance, and the lowest centre that has it."""

    def tile_length(self, width: int, precision: Precision, room: int) -> int:
        """How many others a search with so many bytes of scratch is to take at a time."""

    def top_k(
        self,
        rows: Rows,
        others: Rows,
        k: int,
        metric: Metric,
        room: int,
        gives_up: bool,
        limits: Array | None = None,
    ) -> tuple[Neighbours, Array]:
        """Each row's k best by the reference, and the rows that are left without them.

        It leaves rows only if it `gives_up`, and too many others are about as near as their k-th.
        With `limits`, a row meets only so many of the first others, which are k or more.
        """

    def local_join(
        self, rows: Rows, standing: Standing, members: Array, metric: Metric, room: int
    ) -> Iterator[Array]:
        """Pairs as `row << 32 | other`, in parts that fit the room, and perhaps repeated.

        A row of `members` has `MEMBERS` positions in `rows`, or -1. Any two of them are among the
        pairs if the one does not know the other, and the reference might put it on its list.
        """

    def merge_lists(self, lists: Lists, targets: Array, offers: Neighbours) -> None:
        """Put each row of `offers` into its target list, as new, but for known and negative ids.

        A neighbour always comes with the same cost, so the order of the offers changes nothing.
        """

    def prune(self, rows: Rows, candidates: Neighbours, most: int, metric: Metric) -> Neighbours:
        """Of each list, in order, those to which no kept one is nearer than their own cost.

        Ids are positions in `rows`. It keeps `most` or fewer, and short lists end in -1.
        """

    def first_distinct(self, ids: Array, most: int) -> Array:
        """The first `most` different ids of each row, as int32. Any -1 goes to the end."""

    def beam_search(
        self, queries: Rows, rows: Rows, links: Links, width: int, probes: int, metric: Metric
    ) -> Lists:
        """The `width` best rows that a walk meets, until the first `probes` have had their turn.

        A turn offers a row's links to the beam. On the upper levels the beam holds one row.
        """

    def least(self, costs: Array, k: int) -> Neighbours:
        """The k lowest entries of each row, with their columns as ids.

        NaN counts as infinity. It may overwrite `costs`, and takes `LEAST_BYTES` for each.
        """

    def pq_encode(
        self,
        values: Array,
        centres: Array | None,
        labels: Array | None,
        books: Codebooks,
        errors: Array | None = None,
    ) -> Array:
        """A byte for each row and subspace: the lowest word that is nearest to its residual.

        With no centres the rows are residuals. `errors` takes the scaled squared distances, by
        subspace and row.
        """

    def scan_lists(
        self, lists: Inverted, queries: Array, probes: Array, k: int, length: int, metric: Metric
    ) -> tuple[Neighbours, np.ndarray]:
        """Each query's k best positions in the lists that it probes, by the reference, or -1.

        It measures `length` entries for each, and also returns the queries which need more.
        """

    def spmm(
        self,
        matrix: Csr,
        x: Array,
        less: Array | None = None,
        plus: Array | None = None,
        factors: Array | None = None,
    ) -> Array:
        """`matrix @ x - less + plus * factors`, with a factor for each column, all of one type.

        The width is a multiple of `COLUMN_STEP`. An entry's bits depend on no other row or column.
        """

    def matmul(self, left: Array, right: Array) -> Array:
        """`left @ right`. Its bits depend on the shapes, and not on the number of threads."""

    def track(self, rows: Rows, metric: Metric, n_centres: int) -> Tracker: ...

    def rehearse(self, rows: Rows, metric: Metric, n_centres: int) -> None:
        """A hint that k-means is about to run on these rows, so that compiling can start."""

    def extent(self, rows: Rows, weights: Array | None) -> Array:
        """Each weighted column's largest magnitude and its finest bit, as two rows."""

    def count_labels(self, labels: Array, n_clusters: int) -> np.ndarray:
        """How many rows have each label."""

    def list_moves(self, labels: Array, previous: Array | None, n_clusters: int) -> Moves:
        """A leaving and a joining move for each row that changed its label, sorted by label."""

    def accumulate(
        self,
        sums: Array,
        sizes: Array | None,
        rows: Rows,
        weights: Array | None,
        anchors: Array,
        moves: Moves | None,
    ) -> None:
        """Apply moves to fixed-point `sums` (limb, cluster, column), and count them in `sizes`.

        `anchors` come from a `Grid`. With no moves, every row joins cluster 0.
        """

    def divide(self, sums: Array, divisors: Array, units: Array, precision: Precision) -> Array:
        """Each cluster's sums over its divisor, or over 1 if that is 0. `units` are a `Grid`'s."""
