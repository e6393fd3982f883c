"""The `distgpu` command, which lists its moments on standard output and dies or waits at one.

python -m tests.workflow.hooked die|wait MOMENT run FILE
"""

import os
import signal
import sys
from contextlib import contextmanager

from distgpu import cli
from distgpu.formats.saved import ResultWriter
from distgpu.runtime.progress import Advanced
from distgpu.workflow import display

create = ResultWriter.create


def reach(moment):
    print(moment, flush=True)
    if moment == chosen and action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif moment == chosen:
        sys.stdin.readline()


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


if __name__ == "__main__":
    action, chosen, *arguments = sys.argv[1:]
    display.choose_display = lambda: listing
    ResultWriter.create = create_and_tell
    cli.app(arguments)
