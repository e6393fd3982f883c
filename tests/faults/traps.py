"""Faults at scripted points of a job, set by wrapping functions in the process that runs them."""

import os
import signal
import time
from dataclasses import dataclass
from functools import wraps
from itertools import count
from pathlib import Path
from pkgutil import resolve_name

import pytest

from distgpu.backend.protocol import pulse
from distgpu.runtime.peers import Peers

SURVEY = "distgpu.runtime.desk.describe_device"
READ = "distgpu.formats.zarr_local.LocalZarrRows._read"
LOAD = "distgpu.runtime.shard.Shard._block"
SEEDING = "distgpu.kmeans.lloyd.seed_centres"
ROUND = "distgpu.kmeans.lloyd._round"
OVERLAP = "distgpu.kmeans.assignment.Tally.anticipate"
SNAPSHOT = "distgpu.runtime.member.Member.keep"
RUN = "distgpu.kmeans.lloyd._run"
LABELLING = "distgpu.runtime.columns.Columns._compute"
PICK_UP = "distgpu.runtime.results.compute_chunk"
WRITE = "zarr.Array.__setitem__"

_patches = pytest.MonkeyPatch()
_rank = None


def patch(target, value):
    """A colon after a package tells its attribute from a module of the same name."""
    owner, _, name = target.rpartition(":" if ":" in target else ".")
    _patches.setattr(resolve_name(owner), name, value)


def before(target, action):
    """Call `action` with the arguments of each call of a function, first."""
    original = resolve_name(target)

    @wraps(original)
    def wrapped(*args, **options):
        action(*args)
        return original(*args, **options)

    patch(target, wrapped)


def undo():
    _patches.undo()


def die(trap):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(trap):
    os.kill(os.getpid(), signal.SIGSTOP)


def work_on(trap):
    """Like a long computation, which notices when its job is stopped."""
    while not trap.is_released:
        pulse.get()()
        time.sleep(0.01)


def hang(trap):
    """Like a kernel that never returns."""
    while not trap.is_released:
        time.sleep(0.01)


def run_out_of_memory(trap):
    raise MemoryError


def fail_to_read(trap):
    raise OSError("the disk is unwell")


@dataclass
class Trap:
    """Springs from a process's `call`th call of `target` on, so many `times` in all processes."""

    folder: Path
    target: str
    action: object
    call: int = 1
    rank: int | None = None
    times: int = 1

    def set(self):
        calls = count(1)

        def spring(*args):
            if next(calls) >= self.call and self.rank in (None, _rank) and self._claim():
                self.action(self)

        before(f"{Peers.__module__}.Peers.__init__", _note_rank)
        before(self.target, spring)

    @property
    def victims(self):
        """The id of the process in which it sprang, each time."""
        return [int(path.readlink().name) for path in self.folder.glob("sprung-*")]

    @property
    def is_released(self):
        return (self.folder / "released").exists()

    def release(self):
        (self.folder / "released").touch()

    def _claim(self):
        for number in range(self.times):
            try:
                # A link is made with its content in one step, and by one process only.
                (self.folder / f"sprung-{number}").symlink_to(str(os.getpid()))
            except FileExistsError:
                continue
            return True
        return False


def _note_rank(peers, rank=0, *rest):
    global _rank
    _rank = rank
