"""Locks that end with their process, and leave no file once released."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_ATTEMPTS = 100


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold a lock, making its folder if need be. Without `wait`, tell whether it was free.

    Where the file system has no locks, nobody waits and no lock counts as free.
    """
    while True:
        with os.fdopen(_create(path), "wb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                if error.errno not in (errno.EWOULDBLOCK, *_UNSUPPORTED):
                    raise
                if not wait:
                    break
            # The last holder unlinked the file that we waited for, and another may have its name.
            if _is_at(path, file.fileno()):
                try:
                    yield True
                finally:
                    path.unlink(missing_ok=True)
                    with suppress(OSError):  # Closing would leave it held by a forked child.
                        fcntl.flock(file, fcntl.LOCK_UN)
                return
    yield False


def _create(path: Path) -> int:
    # Others make the folder too, and remove it whenever it is empty.
    for _ in range(_ATTEMPTS):
        with suppress(FileExistsError, FileNotFoundError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    raise OSError(f"Cannot create the folder {path.parent}. Choose another path.")


def _is_at(path: Path, file: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file))
    except FileNotFoundError:
        return False
