"""What a worker answers about its jobs, from its event loop, while their tasks compute."""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from operator import sub
from typing import Any, NamedTuple

from distributed import Worker
from distributed.core import Status

from distgpu.backend.protocol import cpu_threads
from distgpu.backend.select import get_backend, resolve_backend
from distgpu.runtime.member import Member
from distgpu.runtime.memory import Demand, Device, Plan, Room
from distgpu.runtime.room import describe_device, machine_room, measure_room
from distgpu.runtime.wire import pack

WAIT_SECONDS = 2


class CrowdedError(Exception):
    """Another job took the memory between this one's plan and its start."""


class Description(NamedTuple):
    device: Device
    threads: int
    host: str
    device_id: str
    machine: Room
    """What is free on its machine and its card, for all the workers there."""
    is_shared: bool
    """Whether other jobs are running here, which will give their memory back."""


async def describe_worker(
    setting: str, demand: Demand, stall: float, dask_worker: Worker
) -> list[Description | str]:
    """Open this worker's desk, and say what it could give a job, or why it can give nothing."""
    if "distgpu" not in dask_worker.extensions:
        dask_worker.extensions["distgpu"] = Desk(dask_worker)
    desk = dask_worker.extensions["distgpu"]
    # The first call imports the backend and starts the device, which takes seconds.
    return [desk.obstacle(stall) or await asyncio.to_thread(desk.describe, setting, demand)]


class Desk:
    """One for each worker. It tracks the running members, and the memory promised to them."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.loop = worker, asyncio.get_running_loop()
        self._members: dict[str, Member] = {}
        self._changed = asyncio.Condition()
        # A plan's memory is taken bit by bit, so what is free now says too little.
        self._promised: dict[str, Room] = {}
        self._unpromised = Room()
        self._promising = threading.RLock()
        worker.handlers |= {
            "distgpu_poll": self._poll,
            "distgpu_post": self._post,
            "distgpu_stop": self._stop,
        }

    def obstacle(self, stall: float) -> str:
        if self.worker.status is not Status.running:
            return f"is {self.worker.status.name.replace('_', ' ')}"
        if any(member.idle_seconds > stall for member in list(self._members.values())):
            return f"has got nothing done for over {stall:g} s"
        return ""

    def describe(self, setting: str, demand: Demand) -> Description:
        backend, threads = resolve_backend(setting), self.worker.state.nthreads
        cpu_threads.set(threads)
        with self._promising:
            room, is_shared = self._room(backend), bool(self._promised)
        device = describe_device(backend, demand, room)
        identity = socket.gethostname(), get_backend(backend).device_id()
        return Description(device, threads, *identity, machine_room(backend), is_shared)

    def reserve(self, member: Member, backend: str, plan: Plan) -> None:
        host = plan.host_bytes if backend == "gpu" else plan.device_bytes
        need = Room(plan.device_bytes, host, plan.disk_bytes)
        with self._promising:
            room = self._room(backend)
            if not self._promised:
                self._unpromised = room
            elif (
                need.device > room.device or need.host > room.host or need.disk > max(room.disk, 0)
            ):
                raise CrowdedError
            self._promised[member.name] = need

    def _room(self, backend: str) -> Room:
        with self._promising:
            now = measure_room(backend, self.worker)
            if not self._promised:
                return now
            promised = map(sum, zip(*self._promised.values(), strict=True))
            return Room(*map(min, now, map(sub, self._unpromised, promised)))

    def admit(self, member: Member) -> None:
        self._members[member.name] = member
        self.notify()

    def dismiss(self, member: Member) -> None:
        with self._promising:
            self._promised.pop(member.name, None)
        del self._members[member.name]
        self.notify()

    def notify(self) -> None:
        async def wake() -> None:
            async with self._changed:
                self._changed.notify_all()

        if not self.loop.is_closed():
            asyncio.run_coroutine_threadsafe(wake(), self.loop)

    async def _until(self, condition: Callable[[], Any], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(condition)

    async def _poll(self, name: str, seconds: float, answer: Any) -> dict[str, Any]:
        """Pass on the client's answer, and wait a while for a member's next question."""
        await self._until(lambda: name in self._members, seconds)
        if (member := self._members.get(name)) is None:
            return {}
        if answer:
            member.deliver("answer", answer)
        await self._until(lambda: member.questions or name not in self._members, seconds)
        question = member.questions.pop() if member.questions else None
        events = [member.events.pop(0) for _ in range(len(member.events))]
        return {"question": question, "events": pack(events), "idle": member.idle_seconds}

    async def _post(self, name: str, key: Any = None, frames: Any = None) -> bool:
        if name not in self._members:
            await self._until(lambda: name in self._members, WAIT_SECONDS)
        if (member := self._members.get(name)) and key:
            member.deliver(key, frames)
        return member is not None

    async def _stop(self, name: str, seconds: float) -> None:
        if member := self._members.get(name):
            member.stop()
            await self._until(lambda: name not in self._members, seconds)
