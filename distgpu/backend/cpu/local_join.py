"""Score the members of each join against one another, and list the hopeful pairs."""

from collections.abc import Iterator

import numpy as np

from distgpu.backend.arrays import runs_within
from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.cpu.screen import Frame, Screen
from distgpu.backend.lists import MEMBERS, PROPOSAL_BYTES, Standing
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Rows

JOIN_BYTES = MEMBERS**2 + 16


@compiled
def _mark(
    marks: np.ndarray,
    counts: np.ndarray,
    members: np.ndarray,
    placed: np.ndarray,
    errors: np.ndarray,
    thresholds: np.ndarray,
    standing: Standing,
) -> None:
    width = placed.shape[1] - 2
    tile = np.empty((MEMBERS, width), np.float32)
    for join in range(len(members)):
        slots = np.array(
            [
                slot
                for slot, row in enumerate(members[join])
                if row >= 0 and row not in members[join, :slot]
            ]
        )
        rows = members[join][slots]
        for place, row in enumerate(rows):
            for column in range(width):
                tile[place, column] = placed[row, column]
        products = tile[: len(rows)] @ tile[: len(rows)].T
        biases, reaches = placed[rows, width], placed[rows, width + 1]
        for i, row in enumerate(rows):
            error, threshold, known = errors[row], thresholds[row], standing.known[row]
            for j, other in enumerate(rows):
                is_near = not products[i, j] + biases[j] + error * reaches[j] < threshold
                if is_near and i != j and standing.ids[other] not in known:
                    marks[join, slots[i], slots[j]] = True
                    counts[join] += 1


def _thresholds(
    worst: np.ndarray, squares: np.ndarray, rows: Rows, metric: Metric, scale: float
) -> np.ndarray:
    """The lowest score that a pair of this cost could have."""
    worst, precision = worst.astype(float), rows.precision
    with np.errstate(all="ignore"):
        if metric.product:
            scores = (-worst - precision.tiny) * scale * scale
        else:
            chord = worst if metric.root else np.sqrt((worst + precision.tiny) / metric.factor)
            scores = (squares * (1 - 2.0**-20) - (chord * scale) ** 2 * (1 + 2.0**-17)) / 2
    is_plain = np.isfinite(squares) & (rows.units is None or rows.units[:, 1] != 0)
    return np.where(is_plain, scores, -np.inf)


def local_join(
    rows: Rows, standing: Standing, members: np.ndarray, metric: Metric, room: int
) -> Iterator[np.ndarray]:
    frame = Frame.around(rows, centred=not metric.product)
    screen = Screen(rows, metric, frame)
    own, squares = screen.place(rows, np.arange(len(rows.values)))
    errors, thresholds = (
        own[:, -1].copy(),
        _thresholds(standing.worst, squares, rows, metric, frame.scale),
    )
    del own

    def hopeful(some: np.ndarray) -> Iterator[np.ndarray]:
        marks, counts = np.zeros((len(some), MEMBERS, MEMBERS), bool), np.zeros(len(some), int)

        def mark(start: int, stop: int) -> None:
            parts = (array[start:stop] for array in (marks, counts, some))
            _mark(*parts, screen.placed, errors, thresholds, standing)

        side_by_side(mark, blocks(len(some), MEMBERS**2))
        for run in runs_within(np.cumsum(counts), room * 3 // 4 // PROPOSAL_BYTES):
            slots, j = np.divmod(np.flatnonzero(marks[run.start : run.stop]), MEMBERS)
            places = some[run.start : run.stop].ravel().astype(np.int64)
            yield places[slots] << 32 | places[slots - slots % MEMBERS + j]

    step = room // 4 // JOIN_BYTES + 1
    for first in range(0, len(members), step):
        yield from hopeful(members[first : first + step])
