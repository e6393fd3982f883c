"""Write an index through the Faiss library, whole or not at all."""

import os
import re
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from distgpu.formats.location import Location

LISTS_SUFFIX = r"\.[0-9a-f]{8}\.ivfdata"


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
    """Lists on disk get a new name each time, so an earlier index is whole until it is replaced."""
    check_faiss_target(target)
    faiss, (fs, path) = import_faiss(), target.filesystem()
    folder, _, name = path.rpartition("/")
    lists = f"{name}.{uuid.uuid4().hex[:8]}.ivfdata"
    if target.is_local:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    beside = Path(path).parent if target.is_local else None
    with tempfile.TemporaryDirectory(prefix=f".{name}.", dir=beside) as drafts:
        draft, lists_draft = Path(drafts, name), Path(drafts, lists)
        recorded = f"{folder}/{lists}" if target.is_local else lists
        faiss.write_index(build(Workshop(faiss, str(lists_draft), recorded)), str(draft))
        with target.hiding_credentials():
            for file in filter(Path.exists, (lists_draft, draft)):
                publish = _replace if target.is_local else fs.put_file
                publish(str(file), f"{folder}/{file.name}")
            for old in fs.ls(folder or "/", detail=False):
                found = old.rpartition("/")[2]
                if found != lists and re.fullmatch(re.escape(name) + LISTS_SUFFIX, found):
                    fs.rm_file(old)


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
