"""The `distgpu` command in a forked process, which has the slow imports behind it."""

import logging
import os
import signal
import sys
from contextlib import contextmanager
from subprocess import CompletedProcess
from tempfile import NamedTemporaryFile

import dask.config

from distgpu import cli
from distgpu.formats.saved import ResultWriter
from distgpu.runtime.progress import Advanced
from distgpu.workflow import display
from tests.faults.fleet import PATIENCE, end, spawn


def run_forked(*arguments, settings=None):
    """As `helpers.run_command`, with some of Dask's settings."""
    arguments = list(map(str, arguments))
    with NamedTemporaryFile("r") as output, NamedTemporaryFile("r") as errors:
        process = spawn(_run_into, output.name, errors.name, arguments, settings or {})
        process.join(PATIENCE)
        end(process)
        return CompletedProcess(arguments, process.exitcode, output.read(), errors.read())


def _run_into(output, errors, arguments, settings):
    for stream, file in (sys.stdout, output), (sys.stderr, errors):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), stream.fileno())
    logging.disable(logging.NOTSET)
    dask.config.set(settings)
    cli.app(arguments)


def run_until(chosen, action, pipe, file, settings):
    """Send each moment of a run down the pipe. At the chosen one, die or wait for an answer."""

    def reach(moment):
        pipe.send(moment)
        if moment == chosen and action == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif moment == chosen:
            pipe.recv()

    @contextmanager
    def listing(step):
        def show(event):
            if isinstance(event, Advanced) and event.stage == "rounds":
                reach(f"{step} round {event.done}")

        reach(f"{step} starts")
        yield show

    def create_and_tell(writer, name, *layout, **options):
        if name == "distances":
            reach("half saved")
        return create(writer, name, *layout, **options)

    create, ResultWriter.create = ResultWriter.create, create_and_tell
    display.choose_display = lambda: listing
    dask.config.set(settings)
    cli.app(["run", str(file)])
