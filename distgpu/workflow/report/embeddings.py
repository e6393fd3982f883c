"""Sample each saved 2-D embedding, with any labels that the run has for the same rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from distgpu.runtime.dataset import Dataset
from distgpu.workflow.inputs import Results
from distgpu.workflow.steps import Step

MOST_POINTS = 10_000
WINDOWS, WINDOW_ROWS = 128, 1 << 14
"""However many rows there are, only so many evenly spaced runs of them are read."""


class Sample(NamedTuple):
    n_rows: int
    points: np.ndarray
    labels: np.ndarray | None = None
    labelled_by: str | None = None


def sample_embeddings(steps: Sequence[Step], results: Results) -> dict[str, Sample]:
    """By the name of the step."""
    samples = {}
    for step in _having("embedding", steps, results):
        with suppress(ValueError, OSError):  # Another run may have replaced a result.
            embedding = Dataset(results[step.name].saved.source("embedding"))
            if embedding.shape[1:] == (2,):
                samples[step.name] = _labelled(step, embedding, steps, results)
    return samples


def _having(array: str, steps: Sequence[Step], results: Results) -> Iterator[Step]:
    return (s for s in steps if s.name in results and array in results[s.name].saved.names)


def _labelled(step: Step, embedding: Dataset, steps: Sequence[Step], results: Results) -> Sample:
    """The step's own labels, or else those of the nearest step that has some."""
    sample = Sample(len(embedding), _sampled(embedding))
    place = {other.name: number for number, other in enumerate(steps)}
    others = _having("labels", steps, results)
    for other in sorted(others, key=lambda other: abs(place[other.name] - place[step.name])):
        labels = Dataset(results[other.name].saved.source("labels"))
        if other.rows.is_same_rows(step.rows) and labels.shape == embedding.shape[:1]:
            return sample._replace(labels=_sampled(labels), labelled_by=other.name)
    return sample


def _sampled(array: Dataset) -> np.ndarray:
    """The same rows of any array of this length."""
    if len(array) <= MOST_POINTS:
        return array.read_here()
    count = min(WINDOWS, -(-len(array) // WINDOW_ROWS))
    length, random = min(WINDOW_ROWS, len(array) // count), np.random.default_rng(0)
    parts = []
    for start in np.linspace(0, len(array) - length, count).astype(int):
        picks = random.choice(length, min(length, MOST_POINTS // count), replace=False)
        parts.append(array[start : start + length].read_here()[picks])
    return np.concatenate(parts)
