"""Stand-ins for the arrays that a step will save, so that later steps can be planned."""

import uuid

import numpy as np

from distgpu.formats.location import Location
from distgpu.formats.saved import ResultWriter
from distgpu.formats.zarr_source import rows_of


class PromisedRows:
    """A source of zeros that takes as much memory to read as the saved array will."""

    def __init__(self, result: Location, name: str, like: np.ndarray) -> None:
        # The writer chooses the layout, so let it make the metadata, in this process's memory.
        scratch = Location.of(f"memory://{uuid.uuid4().hex}")
        array = ResultWriter(scratch).create(name, like.shape, like.dtype)
        fs, root = scratch.filesystem()
        fs.rm(root, recursive=True)
        rows = rows_of(array, result / name, fill_missing=False)
        self.shape, self.dtype, self.overhead = rows.shape, rows.dtype, rows.overhead
        self.pieces, self.locate, self.path = rows.pieces, rows.locate, rows.path

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = 0
