"""Stand-ins for the arrays that a step will save, so that later steps can be planned."""

import uuid

import numpy as np

from distgpu.formats.location import Location
from distgpu.formats.saved import ResultWriter
from distgpu.formats.source import Wrapper
from distgpu.formats.zarr_source import rows_of


class PromisedRows(Wrapper):
    """A source of zeros that takes as much memory to read as the saved array will."""

    def __init__(self, result: Location, name: str, like: np.ndarray) -> None:
        # The writer chooses the layout, so let it make the metadata, in this process's memory.
        scratch = Location.of(f"memory://{uuid.uuid4().hex}")
        array = ResultWriter(scratch).create(name, like.shape, like.dtype)
        fs, root = scratch.filesystem()
        fs.rm(root, recursive=True)
        super().__init__(rows_of(array, result / name, fill_missing=False))

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = 0
