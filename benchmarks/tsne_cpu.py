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
from workflows.prepare_data import load_fashion_mnist

TRUSTED_ROWS, TRUSTED_NEIGHBOURS, WARMING_ROWS = 4000, 15, 600


def trust(rows: Any, layout: Any) -> str:
    first = rows[:TRUSTED_ROWS], layout[:TRUSTED_ROWS]
    return f"{manifold.trustworthiness(*first, n_neighbors=TRUSTED_NEIGHBOURS):.4f}"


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


if __name__ == "__main__":
    main()
