"""The CPU backend: each operation's readable definition, and the oracle of the GPU's."""

import numpy as xp

from distgpu.backend.cpu import density, svm, tsne, umap
from distgpu.backend.cpu.accumulate import accumulate, count_labels, divide, extent, list_moves
from distgpu.backend.cpu.beam_search import beam_search
from distgpu.backend.cpu.device import (
    asarray,
    device_id,
    device_name,
    download,
    fill,
    free_memory,
    is_out_of_memory,
    pinned,
    rehearse,
    release_memory,
    settle,
    upload,
)
from distgpu.backend.cpu.digest import digest, digest_runs
from distgpu.backend.cpu.finite import find_non_finite
from distgpu.backend.cpu.footprint import footprint
from distgpu.backend.cpu.least import least
from distgpu.backend.cpu.local_join import local_join
from distgpu.backend.cpu.matmul import matmul
from distgpu.backend.cpu.merge_lists import merge_lists
from distgpu.backend.cpu.nearest import nearest, track
from distgpu.backend.cpu.pairwise import pairwise
from distgpu.backend.cpu.pq_encode import pq_encode
from distgpu.backend.cpu.prune import first_distinct, prune
from distgpu.backend.cpu.reference import matrix, pair_distances, prepare
from distgpu.backend.cpu.scan_lists import scan_lists
from distgpu.backend.cpu.sparse import sparse_terms
from distgpu.backend.cpu.spmm import spmm
from distgpu.backend.cpu.sum_terms import sum_terms
from distgpu.backend.cpu.top_k import tile_length, top_k

__all__ = [
    "accumulate",
    "asarray",
    "beam_search",
    "count_labels",
    "density",
    "device_id",
    "device_name",
    "digest",
    "digest_runs",
    "divide",
    "download",
    "extent",
    "fill",
    "find_non_finite",
    "first_distinct",
    "footprint",
    "free_memory",
    "is_out_of_memory",
    "least",
    "list_moves",
    "local_join",
    "matmul",
    "matrix",
    "merge_lists",
    "nearest",
    "pair_distances",
    "pairwise",
    "pinned",
    "pq_encode",
    "prepare",
    "prune",
    "rehearse",
    "release_memory",
    "scan_lists",
    "settle",
    "sparse_terms",
    "spmm",
    "sum_terms",
    "svm",
    "tile_length",
    "top_k",
    "track",
    "tsne",
    "umap",
    "upload",
    "xp",
]
