import fsspec
import numpy as np


def rows(shape, dtype="float32", seed=0):
    """Values from 1 to 99, so that no chunk holds only the fill value."""
    return np.random.default_rng(seed).uniform(1, 100, shape).astype(dtype)


def read(source, start=0, stop=None):
    stop = source.shape[0] if stop is None else stop
    out = np.full((stop - start, *source.shape[1:]), 111, source.dtype)
    source.read(start, stop, out)
    return out


def files(url):
    """The contents of each file under a path or URL."""
    fs, root = fsspec.url_to_fs(url)
    return {name[len(root) + 1 :]: fs.cat_file(name) for name in fs.find(root)}


def overwrite(url, contents):
    with fsspec.open(url, "wb") as file:
        file.write(contents)


def delete(url):
    fs, path = fsspec.url_to_fs(url)
    fs.rm(path, recursive=True)
