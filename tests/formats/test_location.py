import traceback

import fsspec
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem

from distgpu.formats.location import Location
from distgpu.formats.saved import check_target, read_result
from tests.formats.helpers import delete, open_zarr, read, rows

URL = "memory://ann:hunter2@host/data"
OPTIONS = {"headers": {"Authorization": "sesame"}}


@pytest.fixture(autouse=True)
def empty_memory():
    yield
    fsspec.filesystem("memory").store.clear()


def assert_no_credentials(error):
    text = repr(error) + "".join(traceback.format_exception(error, limit=0))
    assert "host/data" in text
    assert "hunter2" not in text
    assert "sesame" not in text


@pytest.mark.parametrize(
    ("url", "printed"),
    [
        ("s3://key:se/cr@et@bucket/x", "s3://bucket/x"),
        ("https://token@host:8000/x?signature=abc", "https://host:8000/x"),
        ("zip://x::https://ann:pw@host/a.zip", "zip://x::https://host/a.zip"),
        ("s3://bucket/ann@home/x/", "s3://bucket/ann@home/x"),
    ],
)
def test_urls_print_without_credentials(url, printed):
    assert repr(Location.of(url, OPTIONS)) == printed


def test_our_messages_hold_no_credentials():
    with pytest.raises(FileNotFoundError) as absent:
        open_zarr(URL, storage_options=OPTIONS)
    assert_no_credentials(absent.value)
    array = zarr.create_array(URL, data=rows((4, 2)))
    delete(f"{URL}/c/0/0")
    for source in [open_zarr(URL, storage_options=OPTIONS), open_zarr(array)]:
        assert "hunter2" not in repr(source) + source.locate(0)
        with pytest.raises(ValueError, match="missing") as missing:
            read(source)
        assert_no_credentials(missing.value)


@pytest.mark.parametrize("call", [open_zarr, read_result, check_target])
def test_a_stores_errors_hold_no_credentials(monkeypatch, call):
    def refuse(*args, **kwargs):
        raise PermissionError(f"403 for {URL} with {OPTIONS}")

    if call is open_zarr:
        zarr.create_array(URL, data=rows((2, 2)))
    monkeypatch.setattr(MemoryFileSystem, "cat_file", refuse)
    with pytest.raises(PermissionError, match="403") as refused:
        call(URL, storage_options=OPTIONS)
    assert_no_credentials(refused.value)
