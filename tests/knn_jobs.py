"""A search in several batches, with many ties, and its answer from whole numbers."""

import numpy as np

_draw = np.random.default_rng(0).integers
QUERIES, DATA = (_draw(0, 5, (rows, 6)).astype(np.float32) for rows in (100, 1500))
K, BATCH, BATCHES = 5, 20, 5
BATCH_BYTES = 20_500
"""As `MODEL_BYTES`, this gives batches of `BATCH` queries."""
MODEL_BYTES = "distgpu.distances.knn.MODEL_BYTES"


def true_neighbours(queries=QUERIES, data=DATA, k=K):
    """By the manhattan distance, which float32 holds exactly here."""
    matrix = np.abs(queries[:, None].astype(int) - data.astype(int)).sum(axis=2)
    indices = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(matrix, indices, 1).astype(np.float32), indices
