"""Put a result in place on an object store, which has no rename and no locks.

Each save has a hidden subfolder, whose arrays never change once the manifest names it. That alone
keeps a result whole. Saves also take turns, for the sake of the copies that plain Zarr reads.
"""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

from distgpu.formats import heartbeat
from distgpu.formats.location import Location
from distgpu.formats.manifest import METADATA, REMOVED, ROOT, Manifest
from distgpu.formats.ownership import STAGE_PREFIX, array_of, check_replaceable, is_staged

_HEARTBEAT = ".heartbeat"
_CLAIM = ".claim"  # Written only once. Another save deletes it before deleting anything else.
_TURN = ".turn"
_PARALLEL_REQUESTS = 32
_LONGEST_PAUSE_SECONDS = 2.0


class RemoteStage:
    """One save's subfolder of the target."""

    _check = staticmethod(check_replaceable)

    def __init__(self, target: Location, save_id: str) -> None:
        self._target = target
        self._id = save_id
        self._name = STAGE_PREFIX + save_id
        self._fs, self._root = target.filesystem()
        self._is_result = False
        self.folder = target / self._name

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other saves from taking this one for dead, and clear up afterwards."""
        try:
            with heartbeat.beating(self.folder / _HEARTBEAT):
                self._mark(_CLAIM)
                yield
        finally:
            with suppress(Exception):  # The next save deletes what stays.
                if self._is_result:
                    self._each(self._delete, [f"{self._name}/{name}" for name in (_CLAIM, _TURN)])
                else:
                    self._sweep()

    def files(self) -> list[str]:
        files = self.folder.files()
        if _CLAIM not in files:
            raise self._taken_for_dead()
        return files

    def publish(self, manifest: Manifest) -> Manifest:
        """Make the staged arrays the result, and return the manifest that readers will find."""
        self._replace(self._take_turn(), manifest)
        self._is_result = True
        return replace(manifest, staged_in=self._name)

    def remove_result(self) -> None:
        if METADATA in (files := self._take_turn()):
            # While its arrays are deleted, a manifest must still show that they are ours.
            self._replace(files, Manifest(self._id, REMOVED, {}, {}, []))
            self._delete(METADATA)

    def _take_turn(self) -> list[str]:
        """Raise a flag and look for others. Of two saves, at least one sees the other's."""
        pause = 0.05
        while True:
            self._mark(_TURN)
            if not any(name.endswith(_TURN) for name in self._sweep()):
                # Files may have been added since the work began.
                return self._check(self._target)
            self._delete(f"{self._name}/{_TURN}")
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            time.sleep(random.SystemRandom().uniform(0, pause))

    def _replace(self, files: list[str], manifest: Manifest) -> None:
        old = [name for name in files if name != METADATA and not is_staged(name)]
        dropped = sorted({*map(array_of, old)} - {*manifest.arrays})
        staged = self._commit(replace(manifest, replaces=dropped or None))
        new = {name for name in staged if _top(name) in manifest.arrays} - {f"{ROOT}/{METADATA}"}
        stale = {*old} - {*map(_in_place, new)}
        self._sweep()
        # An array's metadata goes first and comes last, so plain Zarr never opens half of one.
        self._each(self._delete, (name for name in old if name.endswith(METADATA)))
        self._each(self._delete, (name for name in stale if not name.endswith(METADATA)))
        self._each(self._copy_out, (name for name in new if not name.endswith(METADATA)))
        self._each(self._copy_out, (name for name in new if name.endswith(METADATA)))
        if ROOT in manifest.arrays:
            # The path has been a group until now, when all the array's chunks are there.
            self._commit(manifest, self.folder / ROOT)
        elif dropped:
            self._commit(manifest)

    def _commit(self, manifest: Manifest, array: Location | None = None) -> list[str]:
        """Copy the manifest into place. Unlike a write, that fails once `_sweep` has been here."""
        replace(manifest, staged_in=self._name).write(self.folder, array)
        files = self.files()
        self._copy_out(METADATA)
        return files

    def _sweep(self) -> list[str]:
        """Delete what ended saves left, except the result. Return other live saves' files."""
        staged = [name for name in self._target.files() if is_staged(name)]
        live = []
        for stage in sorted({_top(name) for name in staged}):
            files = [name for name in staged if _top(name) == stage]
            if heartbeat.is_beating(self._target / stage / _HEARTBEAT):
                live += files if stage != self._name else []
                continue
            if not self._holds_result(stage):
                # Its save may only have stalled, so first stop it committing, then look again.
                self._delete(f"{stage}/{_CLAIM}")
                self._delete(f"{stage}/{METADATA}")
                if not self._holds_result(stage):
                    self._each(self._delete, files)
                    continue
            self._each(self._delete, (n for n in files if n.endswith((_CLAIM, _HEARTBEAT, _TURN))))
        return live

    def _holds_result(self, stage: str) -> bool:
        manifest = Manifest.read(self._target)
        return manifest is not None and manifest.staged_in == stage

    def _mark(self, name: str) -> None:
        self._fs.pipe_file(f"{self._root}/{self._name}/{name}", b"")

    def _copy_out(self, name: str, new_name: str | None = None) -> None:
        target = f"{self._root}/{new_name or _in_place(name)}"
        try:
            self._fs.cp_file(f"{self._root}/{self._name}/{name}", target)
        except FileNotFoundError:
            raise self._taken_for_dead() from None

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(f"{self._root}/{name}")

    @staticmethod
    def _each(request: Callable[[str], None], names: Iterable[str]) -> None:
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            list(pool.map(request, names))

    def _taken_for_dead(self) -> OSError:
        return OSError(
            f"The save to {self._target} lost its files. Another save deletes them if this one "
            f"is silent for {heartbeat.SILENCE_SECONDS:.0f} s, or if its clock is that far "
            "behind. Save again."
        )


def _in_place(name: str) -> str:
    """Where plain Zarr looks for a staged file."""
    return name.removeprefix(f"{ROOT}/")


def _top(name: str) -> str:
    return name.partition("/")[0]
