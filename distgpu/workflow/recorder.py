"""Keep a run's `run.json` and `report.html` up to date, however the run ends."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from distgpu.formats.location import Location
from distgpu.formats.small_files import read_start, write_text
from distgpu.runtime.settings import backend_setting, memory_limit
from distgpu.workflow.inputs import Results
from distgpu.workflow.receipts import versions
from distgpu.workflow.record import RunRecord, StepRecord, plain
from distgpu.workflow.report.embeddings import sample_embeddings
from distgpu.workflow.report.page import render
from distgpu.workflow.steps import RECORD, REPORT, Workflow

_SIGNATURES = {RECORD: b'"generator": "distgpu"', REPORT: b'name="generator" content="distgpu"'}
SIGNED_BYTES = 256
QUICK_SECONDS, PAUSES_A_REPORT = 0.1, 20
"""A page that is slow to draw, as with hundreds of steps, is not drawn before every one."""


class Recorder:
    def __init__(self, workflow: Workflow) -> None:
        self._workflow, self._names, self._report_due = workflow, [RECORD, REPORT], -math.inf
        steps = [
            StepRecord(step.name, step.kind, plain(step.described), str(step.target))
            for step in workflow.steps
        ]
        chosen = workflow.cluster
        cluster = {"address": chosen.address, "workers": chosen.workers} if chosen else None
        limit = None if memory_limit() == math.inf else memory_limit()
        settings = {"backend": backend_setting(), "memory-limit": limit}
        places = workflow.file, str(workflow.output)
        self.record = RunRecord(*places, cluster, settings, versions(), steps)

    @contextmanager
    def recording(self, results: Results) -> Iterator[None]:
        """Record how the block ends. By then, `results` must have those of the finished steps."""
        try:
            with self.record.running():
                yield
        except Exception as error:
            self.record.error = self._redact(str(error) or type(error).__name__)
            raise
        finally:
            self.write(results)

    @contextmanager
    def noting_troubles(self, step: StepRecord) -> Iterator[None]:
        show = warnings.showwarning

        def note(message: Warning | str, *origin: Any, **more: Any) -> None:
            if (text := self._redact(str(message))) not in step.warnings:
                step.warnings.append(text)
            show(message, *origin, **more)

        warnings.showwarning = note
        try:
            yield
        finally:
            warnings.showwarning = show
            step.setbacks = list(map(self._redact, step.setbacks))

    def write(self, results: Results | None = None) -> None:
        """Write both files. Only the last call has `results`, for the report's embeddings."""
        self._write(RECORD, self.record.as_json)
        if results is not None or time.monotonic() >= self._report_due:
            start = time.monotonic()
            self._write(REPORT, partial(self._report, results or {}))
            seconds = time.monotonic() - start
            self._report_due = start + PAUSES_A_REPORT * max(seconds - QUICK_SECONDS, 0)

    def _report(self, results: Results) -> str:
        return render(self.record, sample_embeddings(self._workflow.steps, results))

    def _write(self, name: str, text: Callable[[], str]) -> None:
        """A fault here neither ends a run nor hides the error that has ended it."""
        if name not in self._names:
            return
        file = self._workflow.output / name
        try:
            start = read_start(file, SIGNED_BYTES)
            if start and _SIGNATURES[name] not in start:
                self._names.remove(name)
                raise FileExistsError("it holds something that distgpu did not write. Move it.")
            write_text(file, text())
        except (OSError, ValueError) as error:
            warnings.warn(f"Could not write {file}: {error}", stacklevel=1)

    def _redact(self, text: str) -> str:
        """Errors of our own have no credentials, but another library's may."""
        places: list[Location] = [self._workflow.output]
        for step in self._workflow.steps:
            places += [place for _, place in step.places()]
            places += step.exports.values()
        return reduce(lambda text, place: place.redact(text), places, text)
