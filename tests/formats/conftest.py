import uuid

import fsspec
import pytest


@pytest.fixture(params=["local", "url"])
def folder(request, tmp_path):
    """An empty place on disk, or in an object store that has no rename."""
    if request.param == "local":
        yield str(tmp_path)
    else:
        yield f"memory:///{uuid.uuid4().hex}"
        fsspec.filesystem("memory").store.clear()
