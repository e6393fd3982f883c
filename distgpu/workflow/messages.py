"""Text as a command prints it: errors, warnings and figures, one line each."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

FAILED, INTERRUPTED = 1, 130


@contextmanager
def plain_messages(debug: bool, interrupted: str = "Interrupted.") -> Iterator[None]:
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
        print(interrupted, file=sys.stderr)
        sys.exit(INTERRUPTED)
    except Exception as error:
        print(f"Error: {one_line(_explain(error))}", file=sys.stderr)
        sys.exit(FAILED)


def one_line(text: str) -> str:
    """With no character that a terminal would take for a command."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(text.splitlines()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("es" if noun.endswith("s") else "s") * (count != 1)


def paragraph(title: str, lines: Iterable[tuple[str, str]]) -> str:
    lines = list(lines)
    width = max([9, *(len(label) for label, _ in lines)])
    return "\n".join([title, *(f"  {label:<{width}} {one_line(text)}" for label, text in lines)])


def _explain(error: Exception) -> str:
    from distgpu.backend.select import DeviceError
    from distgpu.runtime.keeper import GaveUpError

    is_explained = isinstance(error, ValueError | OSError | ImportError | DeviceError | GaveUpError)
    if is_explained and str(error):
        return str(error)
    return f"{type(error).__name__}: {error} (--debug shows the traceback)"


def _show_warning(message: Warning | str, *origin: object, **more: object) -> None:
    print(f"Warning: {one_line(str(message))}", file=sys.stderr)
