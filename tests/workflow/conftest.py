import numpy as np
import pytest

from tests.workflow.helpers import write_array


@pytest.fixture
def rows(tmp_path):
    """Three blobs of 100, 200 and 300 rows, also stored as rows.zarr."""
    centres = np.repeat(20 * np.eye(3, 4), [100, 200, 300], axis=0)
    rows = (centres + np.random.default_rng(0).normal(size=centres.shape)).astype(np.float32)
    write_array(tmp_path / "rows.zarr", rows)
    return rows
