"""What the benchmarks share: timing and a float64 check."""

import argparse
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from benchmarks.device import free_memory, synchronise, xp
from distgpu.runtime import progress

T = TypeVar("T")

PATIENCE_SECONDS = 1.5
CHECKED_ROWS, CHECKED_QUERIES = 20_000, 100


def best_time(call: Callable[[], T], repeats: int = 200) -> tuple[float, T]:
    """The shortest wall-clock time of a few calls after a first one, and the last result."""
    times: list[float] = []
    while len(times) < 2 or (len(times) <= repeats and sum(times[1:]) < PATIENCE_SECONDS):
        result = None  # frees the last result's memory
        synchronise()
        start = time.perf_counter()
        result = call()
        synchronise()
        times.append(time.perf_counter() - start)
    return min(times[1:]), result


def fit_times(fit: Callable[[], object], repeats: int) -> tuple[float, float]:
    """The best time of a whole fit, and the mean time of its rounds after the first."""

    def ends_of_rounds() -> list[float]:
        ends: list[float] = []

        def listen(event: progress.Event) -> None:
            if isinstance(event, progress.Advanced) and event.done:
                ends.append(time.perf_counter())

        with progress.listening(listen):
            fit()
        return ends

    seconds, ends = best_time(ends_of_rounds, repeats)
    return seconds, (ends[-1] - ends[0]) / (len(ends) - 1)


def chosen(description: str | None, cases: Iterable[T]) -> Iterator[T]:
    """The cases whose names match the command line's pattern, each on an empty memory pool."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the rows")
    pattern = parser.parse_args().pattern
    for case in cases:
        if re.search(pattern, str(case)):
            free_memory()
            yield case


def check(rows: Any, centres: Any, labels: Any) -> tuple[float, int]:
    """In float64, on the first rows: the mean squared distance, and how many labels are wrong."""
    centres, total, wrong = xp.asarray(centres).astype(float), 0.0, 0
    count, step = min(len(rows), CHECKED_ROWS), max(1, (1 << 27) // len(centres))
    for start in range(0, count, step):
        block = rows[start : min(start + step, count)].astype(float)
        best = (xp.square(centres).sum(axis=1) - 2 * block @ centres.T).argmin(axis=1)
        least = xp.square(block - centres[best]).sum(axis=1)
        found = xp.square(block - centres[labels[start : start + len(block)]]).sum(axis=1)
        total, wrong = total + float(least.sum()), wrong + int((found > least * (1 + 1e-6)).sum())
    return total / count, wrong


def missed(queries: Any, data: Any, ids: Any, metric: str = "euclidean") -> int:
    """Of some queries' neighbours, how many repeat or are past the true k-th in float64."""

    def viewed(rows: Any) -> Any:
        rows = rows.astype(float)
        if metric == "correlation":
            rows -= rows.mean(axis=1, keepdims=True)
        is_unit = metric in ("cosine", "correlation")
        return rows / xp.linalg.norm(rows, axis=1, keepdims=True) if is_unit else rows

    step, data, wrong = -(-len(queries) // CHECKED_QUERIES), viewed(data), 0
    for query, found in zip(viewed(queries[::step]), ids[::step], strict=True):
        if metric == "inner_product":
            costs = -(data @ query)
        else:
            costs = xp.linalg.norm(data - query, 1 if metric == "manhattan" else 2, axis=1)
        kth = xp.sort(costs)[len(found) - 1]
        wrong += len(found) - int((costs[xp.unique(found)] <= kth + 1e-6 * abs(kth)).sum())
    return wrong
