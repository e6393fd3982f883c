"""Values as Dask's connections carry them, with large arrays never copied into a pickle."""

import pickle
from concurrent.futures import CancelledError, Future
from typing import Any

import cloudpickle
from distributed.protocol import to_serialize

INLINE_BYTES = 1 << 16


class PeerLostError(Exception):
    """A worker that this attempt at a job needs is gone. The job goes on without it."""


def pack(value: Any) -> list[Any]:
    frames: list[Any] = []

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        if not (is_small := buffer.raw().nbytes < INLINE_BYTES):
            frames.append(to_serialize(buffer.raw()))
        return is_small

    head = cloudpickle.dumps(value, protocol=5, buffer_callback=set_aside)
    return [head if len(head) < INLINE_BYTES else to_serialize(head), *frames]


def unpack(frames: list[Any]) -> Any:
    head, *buffers = map(_content, frames)
    return pickle.loads(head, buffers=buffers)


def packed_bytes(frames: list[Any]) -> int:
    return sum(len(_content(frame)) for frame in frames)


def _content(frame: Any) -> Any:
    # Within one process, Dask hands a message over as it is.
    return getattr(frame, "data", frame)


def error_of(call: Future[Any]) -> BaseException | None:
    """That of a call which has ended. `exception()` itself raises if the call was cancelled."""
    return CancelledError() if call.cancelled() else call.exception()
