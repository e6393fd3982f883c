"""Writers in real processes, which are killed or paused at a chosen step."""

import asyncio
import itertools
import os
import signal
import sys
import threading
from collections import Counter

from s3fs import S3FileSystem

from distgpu.formats.saved import remove_result
from tests.formats.helpers import save

_DISK_STEPS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock"}
_S3_STEPS = {"put_object", "copy_object", "delete_object"}


def exit_code(process):
    process.join()
    return process.exitcode


def save_second(path):
    save(path, 2)


ACTIONS = {"save": save_second, "remove": remove_result}


def act_on_disk(action, path, step, pipe=None):
    """Before that step, die. Or, given a pipe, report and wait for an answer."""
    steps = itertools.count()

    def hook(event, args):
        if event in _DISK_STEPS and ".py" not in str(args[0]) and next(steps) == step:
            if pipe is None:
                os.kill(os.getpid(), signal.SIGKILL)
            pipe.send("paused")
            pipe.recv()

    sys.addaudithook(hook)
    ACTIONS[action](path)
    if pipe:
        pipe.send("done")


def die_on_s3(action, bucket, count):
    """Act on `<bucket>/<n>/result` for each n, stop before its nth write, and die there.

    One process for each step would spend most of its time starting S3 clients.
    """
    call, writes = S3FileSystem._call_s3, Counter()
    stopped = [threading.Event() for _ in range(count)]

    async def call_or_hang(self, method, *args, **kwargs):
        if method in _S3_STEPS:
            step = int(kwargs["Key"].partition("/")[0])
            writes[step] += 1
            if writes[step] > step:
                stopped[step].set()
                await asyncio.Event().wait()
        return await call(self, method, *args, **kwargs)

    def act(step):
        ACTIONS[action](f"{bucket}/{step}/result")
        stopped[step].set()

    S3FileSystem._call_s3 = call_or_hang
    for step in range(count):
        threading.Thread(target=act, args=(step,), daemon=True).start()
        stopped[step].wait()
    os.kill(os.getpid(), signal.SIGKILL)


def save_often(path, version, times, barrier):
    barrier.wait()
    for _ in range(times):
        save(path, version, ["labels", f"only{version}"])
