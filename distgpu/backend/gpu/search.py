"""What the steps of one search for nearest centres share."""

from typing import NamedTuple

from distgpu.backend.gpu.sketch import Sketch
from distgpu.backend.gpu.tiles import Tiles
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Rows


class Search(NamedTuple):
    rows: Rows
    centres: Rows
    x: Sketch
    y: Sketch
    tiles: Tiles
    metric: Metric
    labels: Array
    counters: Array

    @property
    def exact(self) -> tuple[Array, ...]:
        return self.rows.values, self.rows.units, self.centres.values, self.centres.units
