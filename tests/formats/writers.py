"""The same rows in every format, each written by that format's own library."""

import struct
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import zarr

from tests.formats.helpers import overwrite


def table(rows, ids=None, layout="fixed"):
    if layout == "wide":
        columns = {f"x{index}": column for index, column in enumerate(rows.T)}
    else:
        lists = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
        kinds = {"fixed": lists.type, "list": pa.list_(lists.type.value_type)}
        columns = {"vector": lists.cast(kinds.get(layout, pa.large_list(lists.type.value_type)))}
    notes = pa.array(["a", "b"] * len(rows))[: len(rows)].dictionary_encode()
    return pa.table({"note": notes} | columns | ({} if ids is None else {"id": ids}))


def parquet(path, rows, ids=None, layout="fixed", group=70, **options):
    pq.write_table(table(rows, ids, layout), path, row_group_size=group, **options)


def feather(path, rows, ids=None, layout="fixed", group=70, compression="lz4"):
    pa.feather.write_feather(table(rows, ids, layout), path, compression, chunksize=group)


def stream(path, rows, ids=None, layout="list", group=70, keep_notes=True):
    own = table(rows, ids, layout).drop_columns([] if keep_notes else ["note"])
    with pa.ipc.new_stream(str(path), own.schema) as writer:
        writer.write_table(own, group)


def npy(path, rows, order="C", byte_order="="):
    np.save(path, rows.astype(rows.dtype.newbyteorder(byte_order), order))


def big_ann(path, rows):
    Path(path).write_bytes(struct.pack("<II", *rows.shape) + rows.tobytes())


def texmex(path, rows):
    Path(path).write_bytes(b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in rows))


def hdf5(path, rows, ids=None, userblock_size=None, **options):
    with h5py.File(path, "w", userblock_size=userblock_size) as file:
        file.create_dataset("data/vector", data=rows, **options)
        if ids is not None:
            file["id"] = ids


def csv(path, rows, ids=None, delimiter=","):
    frame = table(rows, ids, "wide").to_pandas()
    frame.to_csv(path, sep=delimiter, index=False)


def csv_lists(path, rows, ids=None):
    frame = table(rows, ids).to_pandas()
    frame.assign(vector=rows.tolist()).to_csv(path, index=False)


def zarr_group(path, rows, ids=None, zarr_format=3):
    group = zarr.create_group(path, zarr_format=zarr_format)
    group.create_array("vector", data=rows, chunks=(70, rows.shape[1]))
    if ids is not None:
        dtype = str if ids.dtype.hasobject else ids.dtype
        group.create_array("id", shape=ids.shape, dtype=dtype, chunks=(110,))[:] = ids


WITH_IDS = {
    "fixed.parquet": parquet,
    "list.parquet": partial(parquet, layout="list"),
    "large.parquet": partial(parquet, layout="large", data_page_version="2.0", compression="zstd"),
    "wide.parquet": partial(parquet, layout="wide"),
    "fixed.feather": feather,
    "list.arrow": partial(feather, layout="list", compression="uncompressed"),
    "wide.arrow": partial(feather, layout="wide", compression="zstd"),
    "stream.arrow": stream,
    "large.arrows": partial(stream, layout="large", keep_notes=False),
    "plain.h5": hdf5,
    "offset.h5": partial(hdf5, userblock_size=1024),
    "chunked.hdf5": partial(hdf5, chunks=(30, 2), compression="gzip", shuffle=True),
    "gzip.h5": partial(hdf5, chunks=True, compression="gzip"),
    "lzf.h5": partial(hdf5, chunks=True, compression="lzf", fletcher32=True),
    "wide.csv": csv,
    "wide.tsv": partial(csv, delimiter="\t"),
    "lists.csv": csv_lists,
    "three.zarr": zarr_group,
    "two.zarr": partial(zarr_group, zarr_format=2),
}
WRITERS = WITH_IDS | {
    "c.npy": npy,
    "fortran.npy": partial(npy, order="F"),
    "swapped.npy": partial(npy, byte_order=">"),
    "rows.fbin": big_ann,
    "rows.fvecs": texmex,
}


def write(folder, name, *arrays, **options):
    WRITERS[name](folder / name, *arrays, **options)
    return folder / name


def upload(path, url):
    """Copy a file or a folder into a store, and return its URL there."""
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        overwrite(f"{url}/{file.relative_to(path.parent)}", file.read_bytes())
    return f"{url}/{path.name}"
