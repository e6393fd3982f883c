"""Write an index through the Faiss library, whole or not at all."""

import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from distgpu.formats.location import Location

LISTS_SUFFIX = rb"\.[0-9a-f]{8}\.ivfdata"
ENDING_BYTES = 512
"""An index ends with the path of its lists, and their size."""
DISTANCE_SIZES, PRODUCT_SIZES = (1e-17, 1e16), (1e-34, 1e32)
"""Within these, float32 holds the squared distances of rows, or their products with unit rows."""


class Workshop(NamedTuple):
    """What an index is put together with."""

    faiss: ModuleType
    lists_draft: str
    """The file to fill, if the index keeps its lists on disk."""
    lists_name: str
    """Where that file will be, which the index must record."""


def import_faiss() -> ModuleType:
    try:
        import faiss
    except ImportError:
        raise ImportError(
            'Writing a Faiss index needs faiss-cpu. Install distgpu with pip install ".[faiss]".'
        ) from None
    return faiss


def check_faiss_target(target: Location) -> None:
    """Raise now what `write_faiss` would refuse."""
    import_faiss()
    with target.hiding_credentials():
        fs, path = target.filesystem()
        if fs.isdir(path):
            raise ValueError(f"{target} is a folder, and a Faiss index is a file. Name one.")


def write_faiss(target: Location, build: Callable[[Workshop], Any]) -> None:
    """Write an index. Lists on disk get a new name, so an earlier index is whole until replaced."""
    check_faiss_target(target)
    faiss, (fs, path) = import_faiss(), target.filesystem()
    folder, _, name = path.rpartition("/")
    lists = f"{name}.{uuid.uuid4().hex[:8]}.ivfdata"
    with _drafts_for(target) as drafts:
        draft, lists_draft = Path(drafts, name), Path(drafts, lists)
        recorded = f"{folder}/{lists}" if target.is_local else lists
        faiss.write_index(build(Workshop(faiss, str(lists_draft), recorded)), str(draft))
        with target.hiding_credentials():
            earlier = _lists_named_by(fs, path)
            for file in filter(Path.exists, (lists_draft, draft)):
                publish = _replace if target.is_local else fs.put_file
                publish(str(file), f"{folder}/{file.name}")
            if earlier:
                with suppress(FileNotFoundError):
                    fs.rm_file(f"{folder}/{earlier}")


@contextmanager
def _drafts_for(target: Location) -> Iterator[str]:
    """A local folder. A stage also clears away the drafts of an export that was killed."""
    from distgpu.formats.stage_local import LocalStage

    if target.is_local:
        with (stage := LocalStage(target, uuid.uuid4().hex)).held():
            yield stage.folder.url
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield folder


def _lists_named_by(fs: Any, path: str) -> str | None:
    """The file of lists that the index at `path` names. Any others belong to a renamed index."""
    try:
        ending = fs.cat_file(path, start=max(0, fs.size(path) - ENDING_BYTES))
    except FileNotFoundError:
        return None
    found = re.search(re.escape(os.fsencode(path.rpartition("/")[2])) + LISTS_SUFFIX, ending)
    return os.fsdecode(found[0]) if found else None


def _replace(draft: str, path: str) -> None:
    with Path(draft).open("rb") as file:
        os.fsync(file.fileno())
    Path(draft).replace(path)


def behind_transforms(faiss: ModuleType, index: Any, transforms: list[Any]) -> Any:
    """An index that passes its vectors through these, in order, and then to `index`."""
    if not transforms:
        return index
    whole = faiss.IndexPreTransform(index)
    for transform in reversed(transforms):
        whole.prepend_transform(transform)
    return whole


def require_float32(sizes: np.ndarray, is_product: bool) -> None:
    """Refuse rows that Faiss could not tell apart, by each one's largest value. A few may be so."""
    least, most = PRODUCT_SIZES if is_product else DISTANCE_SIZES
    if sizes.any() and not least <= (size := float(np.median(sizes[sizes > 0]))) <= most:
        raise ValueError(
            f"This index's rows have values of about {size:.0e}, and Faiss, which computes in "
            f"float32, needs them from {least:.0e} to {most:.0e}. Scale the rows before you "
            "add them."
        )
