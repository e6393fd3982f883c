"""Gradient descent on the divergence between the rows' affinities and a layout's similarities."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from distgpu.backend.protocol import Array, Backend, Csr, pulse
from distgpu.backend.tsne import Motion, Pace
from distgpu.runtime.progress import Advanced, report
from distgpu.tsne.repulsion import Repulsion

EXAGGERATED_STEPS, ROUND_STEPS = 250, 50
EARLY_MOMENTUM, MOMENTUM = 0.5, 0.8
FARTHEST = 1e9
"""Beyond it, float32 loses the square of a similarity."""


@dataclass(frozen=True)
class Schedule:
    """The estimator's parameters of these names."""

    early_exaggeration: float
    learning_rate: float
    max_iter: int
    n_iter_without_progress: int
    min_grad_norm: float
    method: str
    angle: float


class Layout(NamedTuple):
    positions: Array
    velocities: Array
    gains: Array
    steps: int = 0
    is_early: bool = True
    divergence: float = 0.0
    least_divergence: float | None = None
    least_at: int = 0
    done: bool = False


class Descent:
    def __init__(self, backend: Backend, affinities: Csr, schedule: Schedule) -> None:
        self._xp, self._operations = backend.xp, backend.tsne
        self._affinities, self._schedule = affinities, schedule
        self._repulsion = Repulsion(backend, schedule.method, schedule.angle)

    def at_rest(self, positions: Array) -> Motion:
        return Motion(positions, self._xp.zeros_like(positions), self._xp.ones_like(positions))

    def round(self, last: Layout) -> Layout:
        """Some steps, and then the decision how to go on."""
        schedule, motion = self._schedule, Motion(*(array.copy() for array in last[:3]))
        phase = (schedule.early_exaggeration, EARLY_MOMENTUM) if last.is_early else (1.0, MOMENTUM)
        pace = Pace(*phase, schedule.learning_rate)
        steps = min(last.steps + ROUND_STEPS, schedule.max_iter)
        for _ in range(last.steps, steps):
            pulse.get()()
            gradient = self._operations.move(motion, *self.forces(motion.positions), pace)
        divergence = self.divergence(motion.positions)
        report(Advanced("layout", steps, schedule.max_iter, ("KL divergence", divergence)))
        layout = last._replace(**motion._asdict(), steps=steps, divergence=divergence)
        is_still = math.sqrt(self._xp.square(gradient).sum()) <= schedule.min_grad_norm
        layout = (self._judge_early if last.is_early else self._judge_late)(layout, is_still)
        return layout._replace(done=layout.done or steps == schedule.max_iter)

    def _judge_early(self, layout: Layout, is_still: bool) -> Layout:
        """The exaggeration ends when its time is up, or it has no more effect."""
        if is_still or layout.steps == EXAGGERATED_STEPS:
            return layout._replace(**self.at_rest(layout.positions)._asdict(), is_early=False)
        return layout

    def _judge_late(self, layout: Layout, is_still: bool) -> Layout:
        if layout.least_divergence is None or layout.divergence < layout.least_divergence:
            layout = layout._replace(least_divergence=layout.divergence, least_at=layout.steps)
        patience = max(self._schedule.n_iter_without_progress, 0)
        return layout._replace(done=is_still or layout.steps - layout.least_at > patience)

    def forces(self, positions: Array, costs: Array | None = None) -> tuple[Array, Array]:
        """The attraction and the repulsion. A GPU works on the first while the second is queued."""
        low, high = self._operations.ends(positions)
        if not -FARTHEST < low <= high < FARTHEST:
            raise ValueError(
                f"The layout has a coordinate beyond {FARTHEST:g}. Lower learning_rate or "
                "early_exaggeration, or scale init down."
            )
        attraction = self._operations.attract(self._affinities, positions, costs)
        return attraction, self._repulsion(positions, low, high)

    def divergence(self, positions: Array) -> float:
        costs = self._xp.empty(len(positions), positions.dtype)
        _, repulsion = self.forces(positions, costs)
        return float(costs.sum()) + math.log(repulsion[-1].sum())
