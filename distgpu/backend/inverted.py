"""Rows in lists by their nearest centre, whole or as product codes, on either backend."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from distgpu.backend.precision import Precision
from distgpu.backend.selection import LEAST_BYTES, PAIR_BYTES

Array: TypeAlias = Any
"""As in the protocol, which imports this file."""

MOST_ENTRIES = 1 << 30
"""In one scan. The positions past these stand for nobody."""
LARGEST_WORD, TYPICAL_RESIDUAL = 2.0**40, 8.0
"""What encoding scales the one to, and a scan the other's largest coordinate."""


def scale_to(target: float, size: float, precision: Precision) -> float:
    """A power of two, in range with its inverse, that brings a size to about a target."""
    exponent, most = math.frexp(target)[1] - math.frexp(size)[1], np.finfo(precision.dtype).maxexp
    return 2.0 ** min(max(exponent, 2 - most), most - 2)


@lru_cache
def subspace_columns(width: int, subspaces: int, multiple: int = 1) -> np.ndarray:
    """A row for each subspace, with its columns and then -1. Their lengths differ by 1 at most."""
    edges, depth = np.arange(subspaces + 1) * width // subspaces, -(-width // subspaces)
    columns = edges[:-1, None] + np.arange(depth + -depth % multiple)
    return np.where(columns < edges[1:, None], columns, -1)


class Codebooks(NamedTuple):
    words: Array
    """Row i has word i of every subspace, each in that subspace's columns."""
    subspaces: int
    scale: float
    """Encoding applies it, so that squares stay in range."""

    @property
    def bits(self) -> int:
        return len(self.words).bit_length() - 1

    @property
    def code_bytes(self) -> int:
        """Of a row, whose codes are packed with the low bits first."""
        return -(-self.subspaces * self.bits // 8)

    @property
    def columns(self) -> np.ndarray:
        return subspace_columns(self.words.shape[1], self.subspaces)


@dataclass(frozen=True, eq=False)
class Decoder:
    """An entry of a list stands for its centre plus its words, or with no codebooks for itself."""

    centres: Array
    books: Codebooks | None
    precision: Precision
    scale: float
    """Of residuals in a screen. It decides how much is proven, never what is found."""
    scratch: dict[str, Any] = field(default_factory=dict)


class Inverted(NamedTuple):
    """Some entries, sorted by list."""

    decoder: Decoder
    codes: Array
    edges: Array
    """Where each list starts, and where the last one ends."""
    longest: np.ndarray
    """On the host, how many entries the longest list has, the longest two, and so on."""
    allowed: Array | None = None

    def scanning_bytes(self, n_probes: int, length: int) -> int:
        """What `scan_lists` takes for each query."""
        width, size = self.decoder.centres.shape[1], self.decoder.precision.dtype.itemsize
        entries = max(int(self.longest[n_probes - 1]), length)
        return (
            entries * (size + LEAST_BYTES // 2)
            + n_probes * (4 * width + 5 * PAIR_BYTES)
            + length * PAIR_BYTES
            + 4 * width * size
        )
