"""The GPU backend: Triton kernels on CuPy arrays, which give the CPU backend's bits."""

import cupy as xp
from cupy import matmul

from distgpu.backend.gpu import density, svm, tsne, umap
from distgpu.backend.gpu.accumulate import accumulate
from distgpu.backend.gpu.beam_search import beam_search
from distgpu.backend.gpu.device import (
    check_device,
    device_id,
    device_name,
    free_memory,
    is_out_of_memory,
    release_memory,
)
from distgpu.backend.gpu.digest import digest, digest_runs
from distgpu.backend.gpu.divide import divide
from distgpu.backend.gpu.extent import extent
from distgpu.backend.gpu.finite import find_non_finite
from distgpu.backend.gpu.footprint import footprint
from distgpu.backend.gpu.least import least
from distgpu.backend.gpu.local_join import local_join
from distgpu.backend.gpu.merge_lists import merge_lists
from distgpu.backend.gpu.moves import count_labels, list_moves
from distgpu.backend.gpu.nearest import nearest
from distgpu.backend.gpu.pairwise import pairwise
from distgpu.backend.gpu.pq_encode import pq_encode
from distgpu.backend.gpu.prune import first_distinct, prune
from distgpu.backend.gpu.reference import matrix, pair_distances, prepare
from distgpu.backend.gpu.rehearsal import rehearse
from distgpu.backend.gpu.scan_lists import scan_lists
from distgpu.backend.gpu.sparse import sparse_terms
from distgpu.backend.gpu.spmm import spmm
from distgpu.backend.gpu.sum_terms import sum_terms
from distgpu.backend.gpu.top_k import tile_length, top_k
from distgpu.backend.gpu.tracker import track
from distgpu.backend.gpu.transfer import (
    asarray,
    download,
    fill,
    pinned,
    settle,
    upload,
)

__all__ = [
    "accumulate",
    "asarray",
    "beam_search",
    "check_device",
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
