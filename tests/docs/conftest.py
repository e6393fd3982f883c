"""A reader's folder, with small versions of the files that the examples name."""

import anndata
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from sklearn.datasets import make_blobs

from tests.docs.pages import ROOT

WIDTH, FILE_ROWS = 16, 100


def write_products(folder, name, rows, classes):
    zarr.create_array(folder / f"{name}.zarr", data=rows)
    table = pa.table(
        {
            "sku": [f"{name}-{number}" for number in range(len(rows))],
            "category": [f"shelf {label}" for label in classes],
            "vector": list(rows),
        }
    )
    (folder / name).mkdir()
    for start in range(0, len(rows), FILE_ROWS):
        pq.write_table(table.slice(start, FILE_ROWS), folder / name / f"part-{start}.parquet")


@pytest.fixture
def folder(tmp_path):
    rows, classes = make_blobs(520, WIDTH, centers=5, cluster_std=4, random_state=0)
    rows = rows.astype(np.float32)
    rows[390:400] = rows[:10]
    write_products(tmp_path, "products", rows[:400], classes[:400])
    write_products(tmp_path, "new", rows[400:500], classes[400:500])
    np.save(tmp_path / "queries.npy", rows[500:])
    anndata.AnnData(rows, obsm={"X_pca": rows[:, :8]}).write_h5ad(tmp_path / "cells.h5ad")
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    return tmp_path
