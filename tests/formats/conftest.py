import logging
import os
import uuid

import fsspec
import pytest
from moto.server import ThreadedMotoServer


@pytest.fixture(params=["local", "url"])
def folder(request, tmp_path):
    """An empty place on disk, or in an object store that has no rename."""
    if request.param == "local":
        yield str(tmp_path)
    else:
        yield f"memory:///{uuid.uuid4().hex}"
        fsspec.filesystem("memory").store.clear()


@pytest.fixture(scope="session")
def s3_server():
    """moto's S3 API on loopback, and the settings that lead every client to it."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server.start()
    yield {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    # Or s3fs asks for each object's size before it reads it, which is a third of all requests.
    monkeypatch.setitem(fsspec.config.conf, "s3", {"max_concurrency": 1})
    url = f"s3://{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(url)
    return url


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a few hundred rows are read in several pieces and steps, in every format."""
    for name in [
        *(f"{module}.PIECE_BYTES" for module in ("arrow", "hdf5", "parquet", "raw", "selected")),
        "zarr_rows.PIECE_BYTES",
        "selected.SHUFFLED_PIECE_BYTES",
        "csv_lines.BLOCK_BYTES",
    ]:
        monkeypatch.setattr(f"distgpu.formats.{name}", 4000)
    monkeypatch.setattr("distgpu.formats.column_rows.STEP_BYTES", 1000)
    monkeypatch.setattr("distgpu.formats.hdf5._LONG_RUN_BYTES", 100)
    monkeypatch.setattr("distgpu.formats.raw._LEAST_RUN_BYTES", 100)
