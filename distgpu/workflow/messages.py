"""Errors and warnings as a command prints them: one line each."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

FAILED, INTERRUPTED = 1, 130


@contextmanager
def plain_messages(debug: bool) -> Iterator[None]:
    """Set up this whole process for a command's output, and exit if the block fails."""
    # A batch system ends a job with SIGTERM. As an interrupt, it removes what is half written.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if debug:
        yield
        return
    logging.disable()
    warnings.showwarning = _show_warning
    # Workers that we start share this terminal, and would repeat this process's warnings in full.
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted. Any finished steps are saved.", file=sys.stderr)
        sys.exit(INTERRUPTED)
    except Exception as error:
        print(f"Error: {one_line(_explain(error))}", file=sys.stderr)
        sys.exit(FAILED)


def one_line(text: str) -> str:
    """With no character that a terminal would take for a command."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(text.splitlines()))


def _explain(error: Exception) -> str:
    from distgpu.backend.select import DeviceError

    if isinstance(error, ValueError | OSError | ImportError | DeviceError):
        return str(error)
    return f"{type(error).__name__}: {error} (--debug shows the traceback)"


def _show_warning(message: Warning | str, *origin: object, **more: object) -> None:
    print(f"Warning: {one_line(str(message))}", file=sys.stderr)
