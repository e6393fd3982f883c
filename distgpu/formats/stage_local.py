"""Put a result in place on a file system: flush it, then rename it under a lock."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from distgpu.formats.file_lock import locked
from distgpu.formats.location import Location
from distgpu.formats.manifest import ROOT, Manifest
from distgpu.formats.ownership import SAVE_ID, check_replaceable

_PARALLEL_FLUSHES = 8


def set_aside(target: Location) -> Location:
    """Where an earlier result waits between the two renames that replace it."""
    path = Path(target.url)
    return Location(str(path.with_name(f".{path.name}.distgpu-earlier")))


def target_name(name: str) -> str:
    """The name of the result that an entry of a folder is, or that it was left beside."""
    return re.sub(r"^\.(.+)\.distgpu(-earlier)?$", r"\1", name)


class LocalStage:
    """One save's folder, in a workspace beside the target that all its saves share."""

    _check = staticmethod(check_replaceable)

    def __init__(self, target: Location, save_id: str) -> None:
        self._location = target
        self._target = Path(target.url)
        self._aside = Path(set_aside(target).url)
        self._workspace = self._target.with_name(f".{self._target.name}.distgpu")
        self._own = self._workspace / save_id
        self._new_parents = [parent for parent in self._target.parents if not parent.exists()]
        self.folder = Location(str(self._own / "new"))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other saves from taking this one for dead, and clear up before and after."""
        try:
            with locked(self._own.with_suffix(".lock")):
                try:
                    self._sweep()
                    Path(self.folder.url).mkdir(parents=True)
                    yield
                finally:
                    shutil.rmtree(self._own, ignore_errors=True)
        finally:
            with suppress(OSError):
                for folder in [self._workspace, *self._new_parents]:
                    folder.rmdir()

    def files(self) -> list[str]:
        return self.folder.files()

    def publish(self, manifest: Manifest) -> Manifest:
        """Make the staged arrays the result, and return the manifest that readers will find."""
        array = self.folder / ROOT if ROOT in manifest.arrays else None
        node = array or self.folder
        manifest.write(node, array)
        self._put_in_place(node)
        return manifest

    def _put_in_place(self, node: Location) -> None:
        stage = Path(node.url)
        with ThreadPoolExecutor(_PARALLEL_FLUSHES) as pool:
            list(pool.map(_flush, [*(stage / name for name in node.files()), stage]))
        with self._turn():
            try:
                if self._target.exists():
                    self._discard(self._aside, "stale")
                    self._target.rename(self._aside)
                stage.rename(self._target)
            except BaseException:
                if self._aside.exists() and not self._target.exists():
                    self._aside.rename(self._target)
                raise
            for path in [self._target, *self._new_parents]:
                _flush(path.parent)
            self._discard(self._aside, "earlier")

    def remove_result(self) -> None:
        with self._turn() as files:
            # In the other order, readers would fall back on an older result.
            self._discard(self._aside, "stale")
            if files:
                self._discard(self._target, "earlier")
            _flush(self._target.parent)

    @contextmanager
    def _turn(self) -> Iterator[list[str]]:
        with locked(self._workspace / "turn.lock"):
            # Files may have been added since the work began.
            yield self._check(self._location)

    def _discard(self, folder: Path, name: str) -> None:
        """Move a folder to where it will be deleted, so that it is never found half deleted."""
        if folder.exists():
            folder.rename(self._own / name)

    def _sweep(self) -> None:
        """Delete what saves left whose locks are free."""
        for save_id in {path.stem for path in self._workspace.iterdir()} - {self._own.name}:
            if re.fullmatch(SAVE_ID, save_id):
                lock = self._workspace / f"{save_id}.lock"
                with suppress(PermissionError), locked(lock, wait=False) as is_dead:
                    if is_dead:
                        shutil.rmtree(self._workspace / save_id, ignore_errors=True)


def _flush(path: Path) -> None:
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    except OSError as error:
        # Some network file systems cannot flush a folder.
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(file)
