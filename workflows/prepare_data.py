"""Write the inputs of the sample workflows.

digits: the test set of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak,
from the UCI Machine Learning Repository, as scikit-learn ships it.

fashion_mnist: Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf (arXiv:1708.07747).
Copyright 2017 Zalando SE, under the MIT licence: https://github.com/zalandoresearch/fashion-mnist
"""

import argparse
import gzip
import os
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from sklearn.datasets import load_digits

DATA = Path(__file__).parent / "data"
FASHION_MNIST = Path(os.getenv("FASHION_MNIST") or "/usr/share/datasets/fashion-mnist")
CHUNK_ROWS, PARQUET_FILES = 4096, 12


def load_fashion_mnist(
    split: Literal["train", "test"] = "train", folder: Path = FASHION_MNIST
) -> tuple[np.ndarray, np.ndarray]:
    """The images, as uint8 rows of 784 pixels, and their classes."""
    prefix = {"train": "train", "test": "t10k"}[split]
    images = _read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
    return images.reshape(len(images), -1), _read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")


def _read_idx(path: Path) -> np.ndarray:
    """IDX is three bytes of type, the number of dimensions, each one's size, and the values."""
    content = bytearray(gzip.decompress(path.read_bytes()))
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def write_digits(output: Path = DATA) -> None:
    _write_rows(output / "digits.zarr", load_digits().data.astype(np.uint8))


def write_fashion_mnist(output: Path = DATA, folder: Path = FASHION_MNIST) -> None:
    for split in ("train", "test"):
        images, _ = load_fashion_mnist(split, folder)
        _write_rows(output / f"fashion_mnist_{split}.zarr", images)
        if split == "train":
            write_parquet(output / "fashion_mnist_train", images)


def write_parquet(folder: Path, images: np.ndarray) -> None:
    """As such data usually comes: several files, with a name and a list of values in each row."""
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in enumerate(np.array_split(np.arange(len(images)), PARQUET_FILES)):
        pixels = pa.FixedSizeListArray.from_arrays(images[rows].ravel(), images.shape[1])
        table = pa.table({"name": [f"image-{row}" for row in rows], "pixels": pixels})
        pq.write_table(table, folder / f"part-{part}.parquet")
    print(f"Wrote {len(images):,} rows of {images.shape[1]} columns to {folder}")


def _write_rows(path: Path, rows: np.ndarray) -> None:
    chunks = (min(CHUNK_ROWS, len(rows)), rows.shape[1])
    zarr.create_array(path, data=rows, chunks=chunks, compressors=None, overwrite=True)
    print(f"Wrote {len(rows):,} rows of {rows.shape[1]} columns to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", choices=["digits", "fashion_mnist"])
    parser.add_argument("--output", type=Path, default=DATA, help="default: %(default)s")
    parser.add_argument(
        "--source",
        type=Path,
        default=FASHION_MNIST,
        help="the folder of Fashion-MNIST's four .gz files (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if arguments.dataset == "digits":
        write_digits(arguments.output)
        return
    try:
        write_fashion_mnist(arguments.output, arguments.source)
    except FileNotFoundError as error:
        parser.exit(
            1,
            f"{error.filename} does not exist. Install Debian's dataset-fashion-mnist, or give "
            "the folder of the four .gz files with --source.\n",
        )


if __name__ == "__main__":
    main()
