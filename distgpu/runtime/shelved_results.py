"""Per-row results that come from a job's shelves, and so cannot be computed again row by row."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.runtime.inputs import Home

if TYPE_CHECKING:
    from distgpu.runtime.table import Table


class Shelved:
    """`function` gives the results of a run of this worker's rows."""

    function, model = "shelved", None

    def __init__(self, table: "Table", function: Callable[[range], Sequence[Array]]) -> None:
        job = table._shard.job
        stays, first = job.rows.home is Home.DEVICE, job.rows.first_row
        xp: Any = table.backend.xp if stays else np
        self.arrays = [xp.empty((job.rows.shape[0], *t.shape), t.base) for t in job.work.results]
        for own in filter(None, table.shelves.batches(8 * job.work.result_bytes)):
            for array, part in zip(self.arrays, function(own), strict=True):
                array[own.start - first : own.stop - first] = part if stays else to_host(part)
