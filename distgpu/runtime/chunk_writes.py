"""Workers fill stored arrays with their own rows, and no chunk has two writers."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from distgpu.backend.protocol import pulse
from distgpu.runtime.peers import Peers


def whole_chunks(
    peers: Peers, edges: np.ndarray, step: int, read: Callable[[range], Sequence[np.ndarray]]
) -> Iterator[tuple[range, Sequence[np.ndarray]]]:
    """Together, the chunks of `step` rows that start among each worker's own.

    `read` gives some of its own rows, and the later workers send the rest of its last chunk.
    """
    start, stop = map(int, edges[peers.rank : peers.rank + 2])
    head = range(start, min(start + -start % step, stop))
    writer = np.searchsorted(edges, start - start % step, side="right") - 1
    parts = [read(head) if head and rank == writer else None for rank in range(peers.size)]
    tails = [part for part in peers.exchange(parts) if part is not None]

    def chunk(first: int) -> tuple[range, Sequence[np.ndarray]]:
        pulse.get()()
        arrays = read(range(first, min(first + step, stop)))
        if first + step > stop and tails:
            arrays = list(map(np.concatenate, zip(arrays, *tails, strict=True)))
        return range(first, first + len(arrays[0])), arrays

    return map(chunk, range(head.stop, stop, step))
