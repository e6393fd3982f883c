"""The jobs that train and fill inverted lists. Making one reads none of its rows."""

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import precision_for
from distgpu.index.ivf.filling import moving_bytes
from distgpu.index.ivf.quantizer import Quantizer
from distgpu.index.ivf.training import Design
from distgpu.kmeans.grouped import grouped_shelving
from distgpu.kmeans.work import fit_work
from distgpu.runtime.inputs import Input
from distgpu.runtime.job import Job, Shelving, Work
from distgpu.runtime.shelved_jobs import RESULT_COPIES

RESIDUAL_COPIES, ROTATING_COPIES, CODE_BYTES = 5, 6, 64
"""While words are learnt: copies of the residuals, and the notes on each of their codes."""
WORD_COPIES, MATRIX_COPIES = 40, 16
LEAST_BATCH, LIST_BYTES = 256, 64


def training_job(sample: Input, design: Design, copied: int) -> Job:
    """`copied` is what the sample takes, if it is a copy."""
    width, precision = sample.shape[1], precision_for(sample.dtype)
    row = width * precision.dtype.itemsize
    copies = RESIDUAL_COPIES * bool(design.subspaces) + ROTATING_COPIES * design.rotates + 2
    learning = design.residuals * (copies * row + CODE_BYTES * design.subspaces)
    learning += row * ((WORD_COPIES << design.bits) + MATRIX_COPIES * width * design.rotates)
    learning += 4 * design.n_lists * row + copied
    if design.groups > 1:
        own = grouped_shelving(sample.shape, precision, design.n_lists, design.groups)
        own = own._replace(
            least_bytes=max(own.least_bytes + copied, learning),
            ample_bytes=own.ample_bytes + learning,
        )
        met = design.n_lists // design.groups * design.max_iter
        work = Work(met, (), 0, method="within room", shelving=own)
    else:
        work = fit_work(sample.shape, precision, design.n_lists, "random", design.max_iter)
        work = work._replace(
            model_bytes=work.model_bytes + copied,
            sample_rows=max(work.sample_rows, design.residuals),
            sample_bytes=work.sample_bytes + learning,
        )
    return Job(sample, design.clustering, precision, work)


def filling_job(quantizer: Quantizer, rows: Input, ids: Input | None) -> Job:
    code_type, given = quantizer.code_type(rows.dtype), () if ids is None else (ids,)
    results = code_type, *[np.dtype(np.int64)] * (1 + len(given))
    entry_bytes, count = sum(dtype.itemsize for dtype in results), rows.shape[0]
    model = 2 * quantizer.nbytes + LIST_BYTES * quantizer.n_labels
    least = model + LEAST_BATCH * moving_bytes(entry_bytes)
    ample = least + count * max(moving_bytes(entry_bytes), RESULT_COPIES * entry_bytes)
    kept = 4 + code_type.itemsize + entry_bytes
    shelving = Shelving(kept, False, least, ample, entry_bytes, keeps_rows=False)

    is_coded, is_rotated = quantizer.words is not None, quantizer.rotation is not None
    copies = 1 + 2 * (is_coded + quantizer.metric.unit_rows) + 3 * is_rotated
    work = Work(len(quantizer.centres), results, model, row_copies=copies, shelving=shelving)
    return Job(rows, EUCLIDEAN, quantizer.precision, work, None, given)
