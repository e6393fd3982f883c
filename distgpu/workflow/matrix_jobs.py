"""The jobs of the pairwise and knn steps, with the checks that their calls make."""

from typing import Any

import numpy as np

from distgpu.distances.choices import distance_for, gram_kernel_for
from distgpu.distances.knn import knn_job
from distgpu.distances.pairwise import matrix_job, sides
from distgpu.runtime.inputs import as_input
from distgpu.runtime.job import Job
from distgpu.workflow.arguments import Shapes
from distgpu.workflow.operation import Arguments


def distances_job(data: Any, Y: Any, metric: str, p: float) -> Job:
    return matrix_job(*sides(data, Y, "data"), distance_for(metric, p))


def kernels_job(
    data: Any, Y: Any, metric: str, gamma: float | None, degree: float, coef0: float
) -> Job:
    rows, others = sides(data, Y, "data")
    distance, _ = gram_kernel_for(
        metric, rows.shape[1], gamma, degree, coef0, rows.dtype, others.dtype
    )
    return matrix_job(rows, others, distance)


def matrix_shapes(job: Job, arguments: Arguments) -> Shapes:
    return [((job.rows.shape[0], job.work.vectors + job.work.further_vectors), job.precision.dtype)]


def neighbours_job(queries: Any, data: Any, k: int, metric: str, p: float) -> Job:
    return knn_job(as_input(queries, "queries"), as_input(data, "data"), k, metric, p)[0]


def neighbours_shapes(job: Job, arguments: Arguments) -> Shapes:
    shape = len(arguments["queries"]), arguments["k"]
    return [(shape, job.precision.dtype), (shape, np.dtype(np.int64))]
