"""Repulsion as a convolution: spread the points on a mesh, transform, and read the fields back.

This is the smooth particle-mesh method. Cubic B-splines blur the points on the way there and on the
way back, and the kernels' spectra are divided by that blur.
"""

import math
from functools import lru_cache

import numpy as np

from distgpu.backend.protocol import Array, Backend
from distgpu.backend.tsne import STENCIL, Mesh

WIDEST_SPACING, FINEST_SPACING = 1 / 3, 2.0**-100
"""Similarity halves over a distance of 1. At a third of that, forces are off by about 0.3%."""
LEAST_SPANNED = 32
"""The layout is about so many nodes wide, or more."""
MARGIN = STENCIL + 4
"""Nodes between the widest offset and the seam, from which undoing the blur spreads ripples."""


def mesh_over(low: float, high: float) -> Mesh:
    """It has room for offsets of either sign. Few sizes occur, so that spectra are reused."""
    fitting = min(max((high - low) / LEAST_SPANNED, FINEST_SPACING), WIDEST_SPACING)
    spacing = WIDEST_SPACING / 2 ** math.ceil(math.log2(WIDEST_SPACING / fitting))
    least = 2 * (math.ceil((high - low) / spacing) + MARGIN)
    step = 1 << least.bit_length() - 3
    return Mesh(low, spacing, math.ceil(least / step) * step)


class Convolution:
    """For layouts of one or two axes."""

    def __init__(self, backend: Backend) -> None:
        self._xp, self._operations = backend.xp, backend.tsne
        self._fft = backend.tsne.fft()
        self._last_spectra = lru_cache(1)(self._spectra)

    def __call__(self, positions: Array, mesh: Mesh) -> Array:
        """As `Operations.repel`, for every point."""
        operations, axes = self._operations, tuple(range(-positions.shape[1], 0))
        charges = operations.spread(positions, mesh)
        kernels = self._last_spectra(mesh.spacing, charges.shape, charges.dtype)
        spectra = kernels * self._fft.rfftn(charges)
        fields = self._fft.irfftn(spectra, charges.shape, axes, norm="forward", overwrite_x=True)
        repulsion = operations.interpolate(fields, positions, mesh)
        repulsion[-1] -= 1  # each point has met itself
        return repulsion

    def _spectra(self, spacing: float, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """Of the force along each axis, and of the similarity. They carry the transform's scale."""
        xp, side, axes = self._xp, shape[0], tuple(range(-len(shape), 0))
        turns = np.fft.fftfreq(side)
        offsets = xp.meshgrid(
            *[xp.asarray(turns * side * spacing, dtype)] * len(axes), indexing="ij"
        )
        similarity = 1 / (1 + sum(offset * offset for offset in offsets))
        kernels = *(offset * similarity * similarity for offset in offsets), similarity
        # One by one, so that they share the charges' plan, which is slow to make on a GPU.
        spectra = xp.stack([self._fft.rfftn(kernel, norm="forward") for kernel in kernels])
        blur = xp.asarray(np.sinc(turns) ** (2 * STENCIL), dtype)
        for axis in axes:
            spectra /= blur[: spectra.shape[axis]].reshape(-1, *[1] * (-1 - axis))
        return spectra
