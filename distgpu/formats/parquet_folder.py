"""Write a folder of Parquet files, whole or not at all."""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distgpu.formats.listing import INCOMPLETE, PART, stage_named_in
from distgpu.formats.location import Location
from distgpu.formats.manifest import METADATA
from distgpu.formats.ownership import check_writable, is_staged, not_ours
from distgpu.formats.patterns import would_change
from distgpu.formats.saved import staging
from distgpu.formats.source import TEXT
from distgpu.formats.stage_local import LocalStage
from distgpu.formats.stage_remote import RemoteStage

FORMAT_VERSION = 1
_OURS = re.compile(rf"{PART.pattern}(\.[0-9a-f]{{32}})?|{re.escape(INCOMPLETE)}")


class PartWriter(NamedTuple):
    """Any process may write a part, and write it again."""

    stage: Location
    count: int  # type: ignore[assignment]

    def name(self, index: int) -> str:
        """Padded, since other readers sort names as text."""
        return f"part-{index:0{max(5, len(str(self.count)))}}.distgpu.parquet"

    def write(self, index: int, columns: Mapping[str, np.ndarray]) -> None:
        """A masked value is written as null, and a row of a 2-D array as a list."""
        arrays = {name: _as_arrow(name, values) for name, values in columns.items()}
        table = pa.table(arrays, metadata={"distgpu.format_version": str(FORMAT_VERSION)})
        buffer = pa.BufferOutputStream()
        repeating = [name for name, values in columns.items() if values.dtype.kind != "f"]
        pq.write_table(table, buffer, use_dictionary=repeating, write_page_checksum=True)
        with self.stage.hiding_credentials():
            fs, root = self.stage.filesystem()
            path = f"{root}/{self.name(index)}"
            if not self.stage.is_local:
                fs.pipe_file(path, buffer.getvalue().to_pybytes())
                return
            if not fs.isdir(root):
                raise _unshared(self.stage)
            # A worker that was given up for lost may be writing the same part.
            fs.pipe_file(draft := f"{path}.{uuid.uuid4().hex}", buffer.getvalue())
            fs.mv(draft, path)


def would_disturb(target: Location, source: Location) -> bool:
    """Whether writing parts there would change what a path or a pattern stands for."""
    return would_change(target, source, target / PartWriter(target, 1).name(0))


def check_folder(target: Location) -> list[str]:
    """Refuse a target that holds anything but such parts, and list what it holds."""
    with target.hiding_credentials():
        check_writable(target)
        files = target.files()
    for name in files:
        if not (_OURS.fullmatch(name) or is_staged(name)):
            raise not_ours(target, name)
    return files


@contextmanager
def write_folder(target: Location, count: int) -> Iterator[PartWriter]:
    """The block has `count` parts written. Until it ends, any earlier ones stay readable."""
    check_folder(target)
    with staging(target, uuid.uuid4().hex, _LocalParts, _RemoteParts) as stage:
        yield (writer := PartWriter(stage.folder, count))
        with target.hiding_credentials():
            names = list(map(writer.name, range(count)))
            if not {*names} <= {*stage.files()}:
                raise _unshared(target)
            stage.publish_parts(names)


class _LocalParts(LocalStage):
    _check = staticmethod(check_folder)

    def publish_parts(self, names: list[str]) -> None:
        fs, root = self.folder.filesystem()
        for draft in {*self.files()} - {*names}:
            fs.rm_file(f"{root}/{draft}")
        self._put_in_place(self.folder)


class _RemoteParts(RemoteStage):
    _check = staticmethod(check_folder)

    def publish_parts(self, names: list[str]) -> None:
        """Before any earlier part is touched, a note makes the staged ones the result."""
        earlier = {name for name in self._take_turn() if not is_staged(name)}
        note = f"distgpu has not finished copying this folder's files from {self._name}\n"
        # As with a manifest, copying it fails if another save has taken this one for dead.
        self._fs.pipe_file(f"{self._root}/{self._name}/{METADATA}", note.encode())
        self.files()
        self._copy_out(METADATA, INCOMPLETE)
        self._each(self._delete, earlier - {INCOMPLETE, *names})
        self._each(self._copy_out, names)
        self._delete(INCOMPLETE)

    def _holds_result(self, stage: str) -> bool:
        return stage_named_in(self._target / INCOMPLETE) == stage


def _unshared(folder: Location) -> ValueError:
    return ValueError(
        f"Nothing was saved, because a worker cannot reach {folder}. Save to a path that this "
        "process and every worker share."
    )


def _as_arrow(name: str, values: np.ndarray) -> pa.Array:
    flat, mask = np.ma.getdata(values).ravel(), np.ma.getmask(values)
    if flat.dtype.kind == "V":  # bfloat16, which Parquet lacks
        flat = flat.astype(np.float32)
    is_text = flat.dtype.kind in "OTU"
    try:
        array = pa.array(
            flat.astype(TEXT if is_text else flat.dtype.newbyteorder("="), copy=False),
            pa.string() if is_text else None,
            mask=None if mask is np.ma.nomask else mask.ravel(),
            from_pandas=is_text,
        )
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise ValueError(f"{name} holds objects that are not strings: {error}") from None
    return array if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(array, values.shape[1])
