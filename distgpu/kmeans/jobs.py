"""The jobs that `KMeans` runs. Building one reads none of its rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distgpu.backend.metrics import METRICS, Metric
from distgpu.backend.precision import precision_for
from distgpu.kmeans.lloyd import Options
from distgpu.kmeans.parameters import as_weights, options_for
from distgpu.kmeans.work import TYPICAL_ROUNDS, fit_work, label_types
from distgpu.runtime.inputs import Input, as_input
from distgpu.runtime.job import Job
from distgpu.runtime.results import mapping_work


def fit_job(parameters: Mapping[str, Any], X: Any, sample_weight: Any) -> tuple[Job, Options]:
    rows = as_input(X, "X")
    options, precision = options_for(parameters, rows), precision_for(rows.dtype)
    rounds = min(options.max_iter, TYPICAL_ROUNDS) * options.n_init
    work = fit_work(rows.shape, precision, options.n_clusters, options.init, rounds)
    weights = as_weights(sample_weight, rows)
    return Job(rows, METRICS[parameters["metric"]], precision, work, weights), options


def labelling_job(rows: Input, sample_weight: Any, metric: Metric, centres: np.ndarray) -> Job:
    precision = precision_for(rows.dtype, centres.dtype)
    work = mapping_work(centres, precision.dtype, label_types(precision))
    return Job(rows, metric, precision, work, as_weights(sample_weight, rows))
