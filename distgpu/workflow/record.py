"""The record of a run, as `run.json` has it."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from numbers import Number
from typing import Any

import numpy as np

from distgpu.runtime import progress

FORMAT_VERSION = 1
MOST_CURVES = 16


@dataclass(kw_only=True)
class Timed:
    status: str = "not run"
    started: str | None = None
    seconds: float | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        self.status, self.started = "running", datetime.now(UTC).isoformat(timespec="seconds")
        start = time.perf_counter()
        try:
            yield
            self.status = "finished"
        except BaseException as error:
            self.status = "failed" if isinstance(error, Exception) else "interrupted"
            raise
        finally:
            self.seconds = round(time.perf_counter() - start, 3)


@dataclass
class StepRecord(Timed):
    """What happened in one step. A skipped step keeps the record from when it ran."""

    name: str
    run: str
    parameters: dict[str, Any]
    saved_in: str
    devices: list[str] = field(default_factory=list)
    resumed: bool = False
    setbacks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    summary: dict[str, str] = field(default_factory=dict)
    quality: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, Any] | None = None
    convergence: list[dict[str, Any]] = field(default_factory=list)

    def note(self, event: progress.Event) -> None:
        if isinstance(event, progress.Placed):
            self.devices += [event.devices] * ([event.devices] != self.devices[-1:])
        elif isinstance(event, progress.SetBack):
            self.setbacks.append(event.reason)
        elif event == progress.RESUMING:
            self.resumed = True
        elif event.measure:
            self._measure(event.stage, event.done, *event.measure)

    def course(self) -> dict[str, str]:
        """Lines on where the step ran, and what held it up."""
        lines = {"resumed": "from an earlier run's checkpoint"} if self.resumed else {}
        if reasons := self.setbacks:
            last = "the last " * (len(reasons) > 1)
            lines["setbacks"] = f"{len(reasons)}, {last}because {reasons[-1]}"
        if places := self.devices:
            lines["device"] = places[-1] + f" (at first {places[0]})" * (places[0] != places[-1])
        return lines

    def _measure(self, stage: str, done: int, name: str, value: float) -> None:
        stage = stage.partition(",")[0]  # The rest may change from round to round.
        curve = next((curve for curve in self.convergence if curve["stage"] == stage), None)
        if curve is None:
            curve = {"stage": stage, "measure": name, "rounds": [], "values": []}
            self.convergence += [curve] * (len(self.convergence) < MOST_CURVES)
        rounds, values = curve["rounds"], curve["values"]
        while rounds and rounds[-1] >= done:  # The job was set back.
            del rounds[-1], values[-1]
        rounds.append(done)
        values.append(float(value))


@dataclass
class RunRecord(Timed):
    workflow: str | None
    output: str
    cluster: dict[str, Any] | None
    settings: dict[str, Any]
    versions: dict[str, str]
    steps: list[StepRecord]
    worker_versions: list[dict[str, str]] = field(default_factory=list)
    error: str | None = None

    def as_json(self) -> str:
        head = {"generator": "distgpu", "format_version": FORMAT_VERSION}
        steps = [{"name": step.name, "run": step.run} | vars(step) for step in self.steps]
        rest = {key: value for key, value in vars(self).items() if key != "steps"}
        return json.dumps(plain(head | rest | {"steps": steps}), indent=2) + "\n"


def moment(record: Timed) -> str:
    """When it started, for people to read."""
    return str(record.started).replace("T", " ").replace("+00:00", " UTC")


def plain(value: Any) -> Any:
    """As strict JSON can hold it: infinity is text, and any other object is its type's name."""

    def simpler(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        return str(item) if isinstance(item, Number) else type(item).__name__

    return json.loads(json.dumps(value, default=simpler), parse_constant=str)
