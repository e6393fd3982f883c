"""How a job tells its caller where it runs and how far it has come."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from distgpu.runtime.threads import assigned


class Placed(NamedTuple):
    devices: str
    """Such as "2 workers, NVIDIA H100 80GB HBM3" or "this process, CPU"."""


class Advanced(NamedTuple):
    stage: str
    done: int = 0
    total: int | None = None
    """The most steps that the stage can take, if known. It may end sooner."""
    measure: tuple[str, float] | None = None
    """The name and the value of what the stage is driving down or up. A report draws its course."""


RESUMING = Advanced("resuming from a checkpoint")


class SetBack(NamedTuple):
    """The job goes on from its last snapshot."""

    reason: str


Event: TypeAlias = Placed | Advanced | SetBack
Listener: TypeAlias = Callable[[Event], None]

listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def listening(callback: Listener | None) -> AbstractContextManager[None]:
    """Send the events of jobs started in this block to `callback`."""
    return assigned(listener, callback)


def report(event: Event) -> None:
    if callback := listener.get():
        callback(event)
