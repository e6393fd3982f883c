"""t-SNE on the CPU beside scikit-learn's, on Fashion-MNIST: python -m benchmarks.tsne_cpu"""

import argparse
import time
from typing import Any

import dask.config
import numpy as np
from sklearn import manifold
from threadpoolctl import threadpool_limits

import distgpu
from benchmarks.tables import header, row
from distgpu.backend import cpu
from distgpu.tsne.repulsion import Repulsion
from workflows.prepare_data import load_fashion_mnist

TRUSTED_ROWS, TRUSTED_NEIGHBOURS, WARMING_ROWS = 4000, 15, 600
ANGLE = distgpu.TSNE().angle


def trust(rows: Any, layout: Any) -> str:
    first = rows[:TRUSTED_ROWS], layout[:TRUSTED_ROWS]
    return f"{manifold.trustworthiness(*first, n_neighbors=TRUSTED_NEIGHBOURS):.4f}"


def force_error(layout: np.ndarray, method: str) -> float:
    """The length of the repulsion's error, over that of the exact one."""
    ends = float(layout.min()), float(layout.max())
    found, exact = (Repulsion(cpu, own, ANGLE)(layout, *ends)[:-1] for own in (method, "exact"))
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    rows = load_fashion_mnist("test")[0].astype(np.float32)
    models = {
        "`fft`": distgpu.TSNE(),
        "`barnes_hut`": distgpu.TSNE(method="barnes_hut"),
        "scikit-learn": manifold.TSNE(random_state=0),
    }
    with (
        threadpool_limits(parser.parse_args().threads),
        dask.config.set({"distgpu.backend": "cpu"}),
    ):
        header("Method", "CPU time", "Trustworthiness", "`kl_divergence_`")
        for name, model in models.items():
            model.fit(rows[:WARMING_ROWS])
            start = time.process_time()
            layout = model.fit_transform(rows)
            seconds = time.process_time() - start
            row(name, f"{seconds:.1f} s", trust(rows, layout), f"{model.kl_divergence_:.3f}")
        header("Method", "Error of the forces, on the first layout")
        for method in "fft", "barnes_hut":
            row(f"`{method}`", f"{force_error(models['`fft`'].embedding_, method):.2%}")


if __name__ == "__main__":
    main()
