"""A table whose shards are futures, which Dask rebuilds from their source when one is lost."""

import asyncio
import gc
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem
from typing import Any, TypeVar
from weakref import WeakSet

import dask.array as da
import dask.config
import numpy as np
from dask.utils import funcname
from distributed import Client, Future, Worker, get_worker, wait
from numpy.typing import DTypeLike

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array, cpu_threads
from distgpu.backend.select import get_backend
from distgpu.runtime import progress
from distgpu.runtime.inputs import BadRowError, Home, Input, is_dask
from distgpu.runtime.shard import Job, Shard, load_shard
from distgpu.runtime.table import Combine, Handle, LocalTable, Table

T = TypeVar("T")

FAN_IN = 4
POLL_SECONDS = 0.2


class ClusterTable(Table):
    """Each of `ranges` is one worker's address and the rows that it is to hold."""

    def __init__(
        self, client: Client, job: Job, rows: Input, weights: Input | None, ranges: dict[str, range]
    ) -> None:
        super().__init__(job, rows.shape, weights is not None)
        self._client, self._rows, self._ranges = client, rows, ranges
        self._futures: WeakSet[Future] = WeakSet()
        inputs = [rows] if weights is None else [rows, weights]
        self._shards = {worker: self._load(inputs, worker) for worker in ranges}

    def __exit__(self, *error: object) -> None:
        try:
            if isinstance(error[1], BadRowError) and len(self._shards) > 1:
                # Any shard may have failed first. The message must name the earliest row.
                for check in self._on_shards("check", _require_finite):
                    check.result()
        finally:
            self._shards.clear()
            if error[1] is not None:
                # A traceback holds its frames' futures for as long as the error is kept.
                for future in list(self._futures):
                    future.release()

    def _load(self, inputs: list[Input], worker: str) -> Future:
        own, args = self._ranges[worker], []
        for source in inputs:
            part = source.data[own.start : own.stop]
            if is_dask(part):
                part = self._client.compute(part, workers=[worker], allow_other_workers=True)
                self._futures.add(part)
            args += [
                source.origin(own.start),
                to_host(part) if source.home is Home.DEVICE else part,
            ]
        return self._submit("load", [worker], load_shard, self.job, *args)

    def _submit(
        self, name: str, workers: list[str], function: Callable[..., Any], *args: Any
    ) -> Future:
        # Arrays travel in the graph, not by scatter, so that the scheduler can send them again.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
            future = self._client.submit(
                partial(_with_worker_threads, function),
                *args,
                key=f"{name.strip('_')}-{uuid.uuid4().hex}",
                workers=workers,
                allow_other_workers=True,  # a strict pin would wait forever for a dead worker
            )
        self._futures.add(future)
        return future

    def _on_shards(self, name: str, function: Callable[..., Any], *args: Any) -> list[Future]:
        return [
            self._submit(name, [worker], Shard.run, shard, function, *args)
            for worker, shard in self._shards.items()
        ]

    def fold(self, function: Callable[..., Any], combine: Combine, *args: Any) -> Handle:
        parts = self._on_shards(funcname(function), function, *args)
        while len(parts) > 1:
            groups = [parts[first : first + FAN_IN] for first in range(0, len(parts), FAN_IN)]
            parts = [self.apply(combine, group) for group in groups]
        return parts[0]

    def map(
        self, function: Callable[..., Sequence[Array]], dtypes: Sequence[DTypeLike], *args: Any
    ) -> tuple[Any, ...]:
        parts = self._on_shards(funcname(function), partial(_on_host, function), *args)
        outputs = [
            [self._client.submit(getitem, part, index) for part in parts]
            for index in range(len(dtypes))
        ]
        futures = [future for output in outputs for future in output]
        self._futures.update(futures)
        wait(futures)
        for future in futures:
            if future.status != "finished":
                future.result()
        return tuple(map(self._join, outputs, dtypes))

    def _join(self, futures: list[Future], dtype: DTypeLike) -> Any:
        if self._rows.home is not Home.LAZY:
            return self._rows.like(np.concatenate(self._client.gather(futures)))
        chunks = (tuple(map(len, self._ranges.values())),)
        name = f"rows-{uuid.uuid4().hex}"
        graph = {(name, index): future for index, future in enumerate(futures)}
        return da.Array(graph, name, chunks, meta=np.empty(0, dtype))

    def apply(self, function: Callable[..., Any], *args: Any) -> Handle:
        on_device = partial(_with_backend, self.job.backend, function)
        return self._submit(funcname(function), list(self._ranges), on_device, *args)

    def put(self, array: Array) -> Handle:
        return super().put(to_host(array))

    def fetch(self, function: Callable[[Any], T], handle: Handle) -> T:
        return self._submit("fetch", list(self._ranges), function, handle).result()

    def drive(self, algorithm: Callable[..., T], *args: Any) -> T:
        if len(self._shards) > 1:
            return algorithm(self, *args)
        listener = progress.listener.get()
        topic = f"distgpu-{uuid.uuid4().hex}" if listener else ""
        if listener:
            self._client.subscribe_topic(
                topic, lambda event: listener(progress.Advanced(*event[1]))
            )
        try:
            return self._on_shards(funcname(algorithm), _drive, topic, algorithm, *args)[0].result()
        finally:
            if listener:
                self._client.unsubscribe_topic(topic)


def _with_worker_threads(function: Callable[..., T], *args: Any) -> T:
    """A worker has one task of a job at a time, which may therefore use all its threads."""
    worker = get_worker()
    token = cpu_threads.set(worker.state.nthreads)
    try:
        return function(*args)
    except Exception:
        worker.loop.add_callback(_collect_once_forgotten, worker, worker.get_current_task())
        raise
    finally:
        cpu_threads.reset(token)


async def _collect_once_forgotten(worker: Worker, key: Any) -> None:
    """Dask leaves a failed task's inputs in a reference cycle, and a shard may fill the device."""
    while key in worker.state.tasks:
        await asyncio.sleep(POLL_SECONDS)
    gc.collect()


def _with_backend(name: str, function: Callable[..., T], *args: Any) -> T:
    return function(get_backend(name), *args)


def _require_finite(shard: Shard) -> None:
    shard.origin.require_finite(shard.backend, shard.rows.values)


def _on_host(function: Callable[..., Sequence[Array]], *args: Any) -> tuple[np.ndarray, ...]:
    return tuple(map(to_host, function(*args)))


def _drive(shard: Shard, topic: str, algorithm: Callable[..., T], *args: Any) -> T:
    def forward(event: tuple[Any, ...]) -> None:
        get_worker().log_event(topic, list(event))

    with progress.listening(forward if topic else None):
        return algorithm(LocalTable(shard), *args)
