"""Run a checked workflow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from distgpu.formats.saved import noting_saves
from distgpu.runtime import progress
from distgpu.runtime.results import preview_chunk
from distgpu.runtime.software import installed_on_workers
from distgpu.workflow.checkpoints import remove_checkpoints
from distgpu.workflow.checks import within
from distgpu.workflow.inputs import Made, Results, opened
from distgpu.workflow.preview import require_within_limit, task_place
from distgpu.workflow.receipts import Finished, find_unchanged, fingerprint, write_receipt
from distgpu.workflow.record import StepRecord
from distgpu.workflow.recorder import Recorder
from distgpu.workflow.sizes import sizes_of
from distgpu.workflow.steps import Step, Workflow
from distgpu.workflow.tables import check_ids

Display: TypeAlias = Callable[[str], AbstractContextManager[progress.Listener | None]]
"""Given a step's name, shows its progress for the length of a `with` block."""


@dataclass(frozen=True)
class Outcome:
    result: Any
    record: StepRecord


def _callers_listener(name: str) -> AbstractContextManager[progress.Listener | None]:
    return nullcontext(progress.listener.get())


def execute(
    workflow: Workflow, display: Display = _callers_listener, rerun: bool = False
) -> list[Outcome]:
    recorder, results = Recorder(workflow), dict[str, Made]()
    run, unchanged = recorder.record, {} if rerun else find_unchanged(workflow.steps)
    due = []
    with recorder.recording(results):
        for number, step in enumerate(workflow.steps):
            if step.name in unchanged:
                saved, record = unchanged[step.name]
                results[step.name] = Made(step.operation.load(saved, record.quality), saved)
                run.steps[number] = replace(record, status="skipped")
            else:
                due.append((step, run.steps[number]))
        with workflow.connect() if due else nullcontext():
            require_within_limit([step for step, _ in due[1:]])  # The first is planned at once.
            unread = [(step.name, rows) for step, _ in due for rows in step.exported_rows()]
            for step, record in due:
                unread = check_ids(unread, results)
                with record.running():
                    recorder.write()
                    with recorder.noting_troubles(record), display(step.name) as show:
                        results[step.name] = _run_step(step, results, record, show)
                _note_finished(step, results, record)
                run.worker_versions = run.worker_versions or installed_on_workers()
    # Not sooner, since not every finished step can be skipped if a later one fails.
    remove_checkpoints(step.checkpoints for step in workflow.steps)
    return [Outcome(results[record.name].result, record) for record in run.steps]


def _run_step(
    step: Step, results: Results, record: StepRecord, show: progress.Listener | None
) -> Made:
    def listen(event: progress.Event) -> None:
        record.note(event)
        if show:
            show(event)

    with within(f"step {step.name}"), progress.listening(listen):
        operation, arguments = step.operation, opened(step.arguments, results)
        if operation.by_chunk:
            # Dask's tasks report nothing, and would find too little memory only once Y is read.
            (job,) = operation.jobs(arguments)
            progress.report(progress.Placed(task_place(preview_chunk(job))))
        with noting_saves(step.target) as saves:
            result = operation.run(arguments, step.target, step.checkpoints)
        saved = saves[-1]
        if step.table:
            progress.report(progress.Advanced("writing Parquet"))
            step.table.write(saved, results)
        record.quality = operation.quality(result, saved)
        with suppress(ValueError, FileNotFoundError):  # Another run is replacing it already.
            record.summary = operation.figures(result)
            record.sizes = sizes_of(result, saved)
        record.summary |= {key: str(file) for key, file in step.exports.items()}
    return Made(result, saved)


def _note_finished(step: Step, results: Results, record: StepRecord) -> None:
    if causes := fingerprint(step, {name: made.saved for name, made in results.items()}):
        write_receipt(step, causes, Finished(results[step.name].saved, record))
