"""The table of metrics that every backend reads."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from distgpu.backend import terms


@dataclass(frozen=True)
class Metric:
    """A sum of squared differences or of products, which a matrix product can screen."""

    name: str
    product: bool = False
    """The term is x * y and the largest sum wins; otherwise (x - y)^2 and the smallest."""
    unit_rows: bool = False
    """Rows are first scaled to length 1. An all-zero row is then at a right angle to all."""
    root: bool = False
    factor: float = 1.0


EUCLIDEAN = Metric("euclidean", root=True)
SQEUCLIDEAN = Metric("sqeuclidean")
# Half the squared chord equals 1 - cos, and keeps its digits when the angle is small.
COSINE = Metric("cosine", unit_rows=True, factor=0.5)
INNER_PRODUCT = Metric("inner_product", product=True)

METRICS = {metric.name: metric for metric in (EUCLIDEAN, SQEUCLIDEAN, COSINE, INNER_PRODUCT)}


SHRINK = 2.0**-64
"""It brings any sum into range, and what it makes underflow cannot show in the quotient."""


class Terms(NamedTuple):
    """Any other sum of one term for each column."""

    term: Callable[..., terms.Real]
    divisor: Callable[..., terms.Real] | None = None
    """The sum is divided by the sum of these, unless it is 0.

    If either sum overflows, both are taken again from the pair's values times `SHRINK`.
    """
    mean: bool = False
    """The sum is divided by the number of columns."""
    root: bool = False
    """The result is the sum's square root, or 0 if rounding made the sum negative."""
    norm: float = 1.0
    """With p, the result is the p-th root of the sum of p-th powers. Infinity gives the largest."""
    of_sets: bool = False
    """Every value is 0 or 1, so a product can count the columns of each kind."""


class View(Enum):
    """What is made of each row before it is compared."""

    AS_IS = auto()
    CENTRED = auto()
    """Less its mean, at any scale. A constant row becomes all zeros."""
    SHARES = auto()
    """Scaled to sum 1. Its values must not be negative, nor all zero."""
    ROOT_SHARES = auto()
    """The square roots of half of each share."""
    NONZERO = auto()
    """1 for each value that is not 0."""


class Distance(NamedTuple):
    measure: Metric | Terms
    view: View = View.AS_IS


DISTANCES = {
    **{name: Distance(metric) for name, metric in METRICS.items()},
    "correlation": Distance(COSINE, View.CENTRED),
    "hellinger": Distance(EUCLIDEAN, View.ROOT_SHARES),
    "manhattan": Distance(Terms(terms.gap)),
    "chebyshev": Distance(Terms(terms.gap, norm=float("inf"))),
    "minkowski": Distance(Terms(terms.gap, norm=2.0)),
    "canberra": Distance(Terms(terms.relative_gap)),
    "braycurtis": Distance(Terms(terms.gap, divisor=terms.span)),
    "jensenshannon": Distance(Terms(terms.entropy_to_mean, root=True), View.SHARES),
    "kl_divergence": Distance(Terms(terms.relative_entropy), View.SHARES),
    "hamming": Distance(Terms(terms.differ, mean=True)),
    "russellrao": Distance(Terms(terms.not_both, mean=True, of_sets=True), View.NONZERO),
    "jaccard": Distance(Terms(terms.gap, divisor=terms.either, of_sets=True), View.NONZERO),
    "dice": Distance(Terms(terms.gap, divisor=terms.span, of_sets=True), View.NONZERO),
}
ALIASES = {"l1": "manhattan", "cityblock": "manhattan", "l2": "euclidean"}


class Finish(NamedTuple):
    """What turns a matrix entry into a Gram kernel's."""

    function: Callable[..., terms.Real]
    gamma: float
    coef0: float
    degree: float


GRAM_KERNELS = {
    "linear": (INNER_PRODUCT, None),
    "poly": (INNER_PRODUCT, terms.polynomial),
    "rbf": (SQEUCLIDEAN, terms.radial),
    "sigmoid": (INNER_PRODUCT, terms.sigmoid),
}
GRAM_ALIASES = {"polynomial": "poly", "tanh": "sigmoid"}
