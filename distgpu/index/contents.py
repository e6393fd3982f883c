"""What each kind of index provides to the public calls, and what they hand to it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array
from distgpu.formats.faiss_file import Workshop
from distgpu.runtime.inputs import Input
from distgpu.runtime.output import Path
from distgpu.runtime.saving import Saving

NOBODY = np.iinfo(np.int64).max
"""While lists are merged, the row of an empty place. It sorts after every real one."""


class SourceError(ValueError):
    """The rows that an index was given are gone, or have changed."""


class SearchOptions(NamedTuple):
    """A search's checked parameters."""

    k: int
    n_probes: int
    refine: int = 1
    allow: np.ndarray | None = None
    """Distinct int64 ids, rising."""
    source: Sequence[Input] | None = None
    """The rows of each `add`, in place of the recorded ones."""


class Found(NamedTuple):
    """Each query's k best, on any device. A short list ends in infinity, -1 and -1."""

    costs: Array
    """Distances, or negated products."""
    rows: Array
    """Numbered in the order in which they were added."""
    ids: Array


class Original(NamedTuple):
    """Some of the rows that were added, in full."""

    vectors: Input
    rows: int | Input
    """The number of the first, or of each."""


class Contents(Protocol):
    """A trained index and its rows. It never changes, so a failed call leaves nothing behind."""

    @property
    def width(self) -> int: ...

    @property
    def n_rows(self) -> int: ...

    @property
    def metric(self) -> Metric: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def most_probes(self) -> int:
        """The `n_probes` past which a search finds no more."""

    def added(
        self, rows: Input, ids: Input | None, checkpoint: Path, saving: Saving | None
    ) -> Self:
        """New contents with these rows too. With `saving`, they are written and read there."""

    def searcher(self, options: SearchOptions) -> Callable[[Array], Found]:
        """A function that answers a batch of queries of this precision, on any device.

        Queries on the host are known to be finite. For others it may raise `NonFiniteError`.
        """

    @property
    def favours_own_rows(self) -> bool:
        """Whether it finds the neighbours of its own rows far more easily than those of others."""

    def is_exact(self, options: SearchOptions) -> bool:
        """Whether such a search's costs are the true ones."""

    def efforts(self, k: int) -> list[int]:
        """The values of `n_probes` that are worth measuring, rising."""

    def originals(self, source: Sequence[Input] | None) -> list[Original]: ...

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values and the arrays that a saved index has."""

    def portable(self) -> Self:
        """The same with its arrays as `Input.for_pickle` gives them."""

    def as_faiss(self, workshop: Workshop, n_probes: int, on_disk: bool | None) -> Any: ...
