"""The operations of a t-SNE layout. They add in other orders than the CPU's, but in fixed ones."""

from distgpu.backend.gpu.tsne.forces import attract, repel
from distgpu.backend.gpu.tsne.mesh import fft, interpolate, spread
from distgpu.backend.gpu.tsne.motion import ends, move

__all__ = ["attract", "ends", "fft", "interpolate", "move", "repel", "spread"]
