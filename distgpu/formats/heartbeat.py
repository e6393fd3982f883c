"""Tell a live save from a dead one, on a store that has no locks."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from distgpu.formats.location import Location

SILENCE_SECONDS = 60.0
_BEATS_PER_SILENCE = 12
_beating_here: set[str] = set()


@contextmanager
def beating(file: Location) -> Iterator[None]:
    """Rewrite a file every few seconds while the block runs, and then delete it."""
    fs, path = file.filesystem()
    ended = threading.Event()

    def beat() -> None:
        record = {"machine": _machine(), "pid": os.getpid(), "time": time.time()}
        fs.pipe_file(path, json.dumps(record).encode())

    def keep_beating() -> None:
        while not ended.wait(SILENCE_SECONDS / _BEATS_PER_SILENCE):
            with suppress(Exception):  # The next beat may get through.
                beat()

    thread = threading.Thread(target=keep_beating, name="distgpu-heartbeat", daemon=True)
    thread.start()
    try:
        _beating_here.add(path)
        beat()
        yield
    finally:
        ended.set()
        thread.join()
        _beating_here.discard(path)
        with suppress(Exception):  # A file that stays falls silent.
            fs.rm_file(path)


def is_beating(file: Location) -> bool:
    fs, path = file.filesystem()
    try:
        record = json.loads(fs.cat_file(path))
    except (FileNotFoundError, json.JSONDecodeError):
        return False
    if record["machine"] and record["machine"] == _machine():
        # So that a run restarted on the same machine need not wait for the silence.
        if record["pid"] == os.getpid():
            return path in _beating_here
        if not psutil.pid_exists(record["pid"]):
            return False
    return time.time() - record["time"] < SILENCE_SECONDS


def _machine() -> str | None:
    """Where a process id has one meaning. Containers can share a host name, so it will not do."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None
