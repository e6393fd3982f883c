"""`GraphIndex`: its parameters, over the calls that all indexes share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from distgpu.backend.metrics import METRICS
from distgpu.checks import Seed, require_integer
from distgpu.index.base import Index
from distgpu.index.graph.contents import Network, require_few_enough
from distgpu.index.graph.jobs import Design, Spec, building_job
from distgpu.index.graph.layers import Summit
from distgpu.runtime.inputs import Input, as_input
from distgpu.runtime.job import Job
from distgpu.runtime.output import Path

if TYPE_CHECKING:
    from distgpu.formats.saved import SavedResult

DEGREES = 4, 128


class GraphIndex(Index):
    """An index that links each row to some near ones, and is searched by walking those links.

    Its distances are exact, and Faiss serves it as an HNSW index. It has nothing to learn, so
    `train` only notes the width.

    Parameters
    ----------
    degree : int
        The most links that a row has on each level, from 4 to 128. It is twice Faiss's M.
    metric : {"euclidean", "sqeuclidean", "cosine", "inner_product"}
    random_state : int, numpy.random.RandomState or None
    checkpoint : path or URL
        A folder from which a killed `fit` or `add` goes on.

    Attributes
    ----------
    n_rows_, n_features_in_ : int

    Examples
    --------
    >>> index = GraphIndex().fit([[0.0], [1.0], [9.0], [12.0]], ids=[10, 11, 12, 13])
    >>> index.search([[10.0]], 2)
    (array([[1., 2.]]), array([[12, 13]]))
    >>> index.search([[10.0]], 2, allow=[11])
    (array([[ 9., inf]]), array([[11, -1]]))
    """

    saved_kind, default_probes = "graph_index", 64

    def __init__(
        self,
        degree: int = 32,
        metric: str = "euclidean",
        random_state: Seed = 0,
        *,
        checkpoint: Path = None,
    ) -> None:
        self.degree = degree
        self.metric = metric
        self.random_state = random_state
        self.checkpoint = checkpoint

    def jobs_for_fit(self, X: Any) -> list[Job]:
        spec = Spec(_design(self.get_params() | {"random_state": 0}), 0, Summit(), has_ids=False)
        return [building_job(as_input(X, "X"), spec, [], with_rows=True)]

    def _check(self, shape: tuple[int, ...] | None) -> None:
        require_integer("degree", self.degree, *DEGREES)
        if shape:
            require_few_enough(shape[0])

    def _trained(self, rows: Input, seed: int) -> Network:
        design = _design(self.get_params() | {"random_state": seed})
        return Network(design, rows.shape[1], rows.dtype)

    def _restored(self, saved: "SavedResult") -> Network:
        return Network.from_saved(_design(saved.parameters), saved)


def _design(parameters: Mapping[str, Any]) -> Design:
    metric, degree, seed = (parameters[name] for name in ("metric", "degree", "random_state"))
    return Design(METRICS[metric], int(degree), seed)
