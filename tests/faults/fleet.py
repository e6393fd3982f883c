"""A Dask cluster of processes that nothing restarts, which a test may kill or freeze."""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress

from distributed import Client, Scheduler, Worker

from distgpu.runtime.local_cluster import LOOPBACK

PATIENCE = 120
"""Seconds after which something that should have happened never will."""
PORTS = {"host": LOOPBACK, "dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
FORKS = multiprocessing.get_context("forkserver")


def eventually(condition):
    """Wait for a true value and return it."""
    deadline = time.monotonic() + PATIENCE
    while not (met := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return met


def spawn(function, *args):
    """Call a function in a new process, which does not outlive this one.

    A process has only one fork server, so every test that forks must come through here.
    """
    FORKS.set_forkserver_preload(["tests.faults.warm"])
    process = FORKS.Process(target=_child, args=(dict(os.environ), function, *args))
    process.start()
    return process


def end(process):
    process.kill()
    process.join()


def follow_parent():
    """End this process once its parent has ended."""

    def wait():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _child(environment, function, *args):
    follow_parent()
    os.environ.clear()
    os.environ.update(environment)
    logging.disable(logging.CRITICAL)
    function(*args)


def _serve(kind, pipe, options):
    async def serve():
        async with kind(**PORTS, **options) as server:
            pipe.send(server.address)
            await server.finished()

    asyncio.run(serve())


class Fleet:
    """Use it in a `with` block, which ends all its processes."""

    def __init__(self):
        self._processes, self.workers = [], {}
        ((self.address, self.scheduler),) = self._start(Scheduler, 1, port=0).items()
        self.client = Client(self.address, set_as_default=False)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.thaw()
        try:
            self.client.close()
        finally:
            for process in self._processes:
                end(process)

    def add(self, count=1, **options):
        options = {"scheduler_ip": self.address, "nthreads": 1, "memory_limit": 0} | options
        self.workers |= (added := self._start(Worker, count, **options))
        eventually(lambda: added.keys() <= self.listed())
        return list(added)

    def kill(self, *workers):
        for worker in workers:
            end(self.workers.pop(worker))
        eventually(lambda: not self.listed() & set(workers))

    def bury(self):
        """Forget the workers that have died or left."""
        listed = self.listed()
        self.kill(*(w for w, own in self.workers.items() if not (own.is_alive() and w in listed)))

    def resize(self, count):
        self.bury()
        self.kill(*list(self.workers)[count:])
        self.add(count - len(self.workers))

    def victim_of(self, trap):
        """Wait for a trap to spring, and say on which worker."""
        (pid,) = eventually(lambda: trap.victims)
        return next(worker for worker, process in self.workers.items() if process.pid == pid)

    def listed(self):
        return set(self.client.nthreads())

    def freeze(self, worker):
        os.kill(self.workers[worker].pid, signal.SIGSTOP)

    def thaw(self):
        for process in filter(FORKS.Process.is_alive, self._processes):
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGCONT)

    def _start(self, kind, count, **options):
        pipes = [FORKS.Pipe(duplex=False) for _ in range(count)]
        processes = [spawn(_serve, kind, sender, options) for _, sender in pipes]
        self._processes += processes
        assert all(receiver.poll(PATIENCE) for receiver, _ in pipes)
        return dict(zip((receiver.recv() for receiver, _ in pipes), processes, strict=True))
