"""The charts that a step's record calls for."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from distgpu.workflow.messages import counted
from distgpu.workflow.record import StepRecord
from distgpu.workflow.report.axes import Axis

MOST_POINTS, MOST_BARS = 400, 20
LOGARITHMIC_SPAN = 30
"""Values whose largest is so many times their smallest get a logarithmic axis."""
_EXPLAINED = {
    "shift": "How far the centres moved each round",
    "residual": "The largest residual of an eigenvector after each round",
}

Point = tuple[float, float]


class Line(NamedTuple):
    name: str
    points: Sequence[Point]


class Chart(NamedTuple):
    title: str
    caption: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    form: str = "line"
    """Or "bars" or "area"."""
    level: tuple[str, float] | None = None
    """The name and the height of a line to compare with."""


def charts_of(step: StepRecord) -> Iterator[Chart]:
    if step.quality.get("n_probes"):
        yield _recall(step.quality)
    if step.sizes and step.sizes["count"]:
        yield _sizes(step.sizes)
    for measure, curves in groupby(step.convergence, lambda curve: curve["measure"]):
        if lines := [line for line in map(_line, curves) if len(line.points) > 1]:
            yield _convergence(measure, lines)


def _recall(quality: dict[str, Any]) -> Chart:
    probes, recalls = quality["n_probes"], quality["recall"]
    return Chart(
        "Recall against probes",
        f"The share of the true {quality['k']:,} nearest rows that a search finds",
        Axis.logarithmic("n_probes", min(probes), max(probes), base=2),
        Axis.linear("recall", min(*recalls, 0.95), 1),
        [Line("recall", list(zip(probes, recalls, strict=True)))],
    )


def _sizes(sizes: dict[str, Any]) -> Chart:
    kind, count, noise = sizes["of"], sizes["count"], sizes["noise"]
    if is_few := count <= MOST_BARS:
        names = list(map(str, sizes["labels"]))
        x = Axis(f"{kind}, largest first", 0.5, count + 0.5, sizes["ranks"], names=names)
    else:
        x = Axis.counting("rank by size", 1, count)
    return Chart(
        f"{kind.capitalize()} sizes",
        f"{sizes['rows']:,} rows in {counted(count, kind)}"
        + f", and {noise:,} in none" * bool(noise),
        x,
        Axis.linear("rows", 0, max(sizes["sizes"][0], 1), least_step=1),
        [Line("rows", list(zip(sizes["ranks"], sizes["sizes"], strict=True)))],
        form="bars" if is_few else "area",
        level=("mean", sizes["rows"] / count),
    )


def _line(curve: dict[str, Any]) -> Line:
    pairs = zip(curve["rounds"], map(float, curve["values"]), strict=True)
    points = [point for point in pairs if math.isfinite(point[1])]
    return Line(curve["stage"], points[:-1][:: len(points) // MOST_POINTS + 1] + points[-1:])


def _convergence(measure: str, lines: list[Line]) -> Chart:
    rounds, values = zip(*(point for line in lines for point in line.points), strict=True)
    least = min(filter(None, values), default=0)
    caption = _EXPLAINED.get(measure, f"The {measure} after each round")
    caption += f", in {len(lines)} runs" * (len(lines) > 1)
    if least > 0 and max(values) >= LOGARITHMIC_SPAN * least:
        y = Axis.logarithmic(measure, least, max(values))
        lines = [Line(name, [point for point in points if point[1]]) for name, points in lines]
        caption += ". Zeros are left out" * (0 in values)
    else:
        y = Axis.linear(measure, min(values), max(values))
    return Chart("Convergence", caption, Axis.counting("round", min(rounds), max(rounds)), y, lines)
