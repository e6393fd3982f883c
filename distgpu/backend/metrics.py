"""The table of metrics that every backend reads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """A sum of one term for each column, and what is done to that sum."""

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
