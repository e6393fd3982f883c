import json
from pathlib import Path

import fsspec
import numpy as np
import zarr
from numpy.testing import assert_array_equal

import distgpu
from distgpu.formats.saved import read_result, write_result


def rows(shape, dtype="float32", seed=0):
    """Values from 1 to 99, so that no chunk holds only the fill value."""
    return np.random.default_rng(seed).uniform(1, 100, shape).astype(dtype)


def open_zarr(given, **options):
    return distgpu.open(given, **options)._source


def read(source, start=0, stop=None):
    stop = source.shape[0] if stop is None else stop
    out = np.full((stop - start, *source.shape[1:]), 111, source.dtype)
    source.read(start, stop, out)
    return out


def files(url):
    """The contents of each file under a path or URL."""
    fs, root = fsspec.url_to_fs(url)
    fs.invalidate_cache()
    return {name[len(root) + 1 :]: fs.cat_file(name) for name in fs.find(root)}


def overwrite(url, contents):
    with fsspec.open(url, "wb") as file:
        file.write(contents)


def delete(url):
    fs, path = fsspec.url_to_fs(url)
    fs.rm(path, recursive=True)


def save(path, version, names=("labels",)):
    with write_result(path, "kmeans", {}, {"version": version}) as writer:
        for name in names:
            writer.put(name, np.full(5, version))


def save_version_1(path):
    """Copy a result with its arrays only in place, as format version 1 first had them."""
    for name, contents in files(str(Path(__file__).parent / "data/version-1")).items():
        overwrite(f"{path}/{name}", contents)


def saved_version(path):
    result = read_result(path)
    for name in result.names:
        assert_array_equal(result.array(name), np.full(5, result.values["version"]))
    return result.values["version"]


def assert_holds_only(folder, path, version):
    """The folder has that result, for distgpu and for plain Zarr, and nothing left over."""
    assert saved_version(path) == version
    found = files(folder)
    inside = f"{path}/"[len(folder) + 1 :]
    manifest = json.loads(found[f"{inside}zarr.json"])["attributes"]["distgpu"]
    assert manifest["replaces"] is None
    names = ["zarr.json"]
    for name in manifest["arrays"]:
        names += [f"{name}/zarr.json", f"{name}/c.0"]
        assert_array_equal(zarr.open_array(f"{path}/{name}", mode="r")[:], np.full(5, version))
    if "://" in path:
        names += [f"{manifest['staged_in']}/{name}" for name in names]
    else:
        assert [entry.name for entry in Path(path).parent.iterdir()] == [Path(path).name]
    assert set(found) == {inside + name for name in names}
