"""One GPU's share of a round of 10^9 x 768 with k = 100,000 on 64: python -m benchmarks.share

The other 63 are stood in for by a post that hands back what it is given. That leaves out the
network alone, and its centres are not used.
"""

import time
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np

import distgpu
from benchmarks.inputs import make_rows
from benchmarks.tables import header, megabytes, milliseconds, row
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import FLOAT32
from distgpu.kmeans.assignment import Tally
from distgpu.kmeans.estimate import Bytes, estimate_means, joined
from distgpu.kmeans.sums import Scales
from distgpu.kmeans.work import fit_work
from distgpu.runtime.inputs import as_input
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import run
from distgpu.runtime.peers import Peers
from distgpu.runtime.table import Table

WORKERS, WIDTH, CLUSTERS, ROUNDS = 64, 768, 100_032, 20
"""The clusters are rounded up to equal ranges, since each range stands in for the others."""
ROWS = 10**9 // WORKERS


class Echo:
    def __init__(self) -> None:
        self._sent: dict[int, Any] = {}

    def send(self, tag: int, values: dict[int, Any]) -> None:
        self._sent = dict(values)

    def receive(self, tag: int, sender: int) -> Any:
        return self._sent.pop(sender)


def timed(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    cp.cuda.runtime.deviceSynchronize()
    start, result = time.perf_counter(), call(*args)
    cp.cuda.runtime.deviceSynchronize()
    return time.perf_counter() - start, result


def rounds(table: Table, centres: cp.ndarray) -> tuple[None, None]:
    backend, scales = table.backend, Scales.of(table)
    table.peers = Peers(0, WORKERS, Echo())
    tally = Tally(table, scales, CLUSTERS)
    totals, times = tally.at(centres), []
    assert sum(map(len, table.resident)) == ROWS
    some = table.resident[0].rows.values[: ROWS // 16]
    cold = min(timed(distgpu.nearest, some, centres)[0] for _ in range(2))
    for _ in range(ROUNDS):
        own = scales.means(backend, totals, table.precision)
        estimating, estimate = timed(estimate_means, table, centres, *own)
        assert estimate is not None
        changing, change = timed(tally.means.change, totals)
        exchange, _ = timed(tally.means.exchange, change, estimate)

        exact, masses = scales.means(backend, totals, table.precision)
        exact = cp.where(cp.asarray(masses > 0)[:, None], exact, centres)
        estimate = centres + joined(table, [Bytes.of(backend, exact - centres)])
        search, _ = timed(tally.anticipate, estimate)
        settling, totals = timed(tally.at, centres := exact)
        times.append((search, settling, estimating + changing, exchange))
    print(f"Sums sent: {megabytes(change.sums.nbytes)}. A full search: {milliseconds(16 * cold)}.")
    header("Round", "Search", "Settling", "Estimate", "Exact exchange")
    for number in 2, 5, 10, ROUNDS:
        row(number, *map(milliseconds, times[number - 1]))
    row(f"Mean of 2 to {ROUNDS}", *map(milliseconds, np.mean(times[1:], axis=0)))
    return None, None


def main() -> None:
    rows = make_rows("float16", ROWS, WIDTH)
    work = fit_work(rows.shape, FLOAT32, CLUSTERS, np.empty(0), ROUNDS)
    job = Job(as_input(rows, "X"), EUCLIDEAN, FLOAT32, work)
    run(job, rounds, rows[:CLUSTERS].astype(np.float32))


if __name__ == "__main__":
    main()
