"""The operations of a t-SNE layout. They add in other orders than the CPU's, but in fixed ones."""

from cupy import fft

from distgpu.backend.gpu.tsne.forces import attract, repel
from distgpu.backend.gpu.tsne.mesh import interpolate, spread
from distgpu.backend.gpu.tsne.motion import move

__all__ = ["attract", "fft", "interpolate", "move", "repel", "spread"]
