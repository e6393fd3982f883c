"""Small text files, such as a run's record, on disk or in an object store."""

import uuid
from pathlib import Path

from distgpu.formats.location import Location


def read_start(file: Location, size: int) -> bytes | None:
    """Up to `size` bytes, or None if there is no such file."""
    with file.hiding_credentials():
        fs, path = file.filesystem()
        try:
            with fs.open(path) as opened:
                return opened.read(size)
        except FileNotFoundError:
            return None


def write_text(file: Location, text: str) -> None:
    """Whole or not at all."""
    content = text.encode(errors="backslashreplace")  # A file's name need not be valid text.
    if not file.is_local:
        with file.hiding_credentials():
            fs, name = file.filesystem()
            fs.pipe_file(name, content)
        return
    path = Path(file.url)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
