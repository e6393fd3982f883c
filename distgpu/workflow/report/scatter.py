"""A sample of an embedding, as SVG paths of dots."""

from typing import NamedTuple

import numpy as np

from distgpu.workflow.report.embeddings import Sample

WIDTH, HEIGHT, MARGIN = 1600, 1000, 30
COLOURS, NO_COLOUR = 20, "none"
"""The page's style sheet has a class for each."""
LAYERS = 8
"""The dots are dealt into layers, so that no colour lies wholly on top of another."""
FENCE = 3
"""A dot is left out if it is so many spans of the middle 98% away, so that the rest can be seen."""


class Scatter(NamedTuple):
    caption: str
    paths: list[tuple[int | str, str]]
    """A colour, and the dots that have it."""
    legend: list[tuple[int | str, str]]
    dot: float


def scatter(sample: Sample) -> Scatter:
    is_shown = _is_inside(sample.points.astype(float))
    places = _placed(sample.points[is_shown].astype(float))
    labels = np.zeros(len(places), int) if sample.labels is None else sample.labels[is_shown]
    names, numbers = np.unique(labels, return_inverse=True)
    has_noise = bool(len(names) and names[0] == -1)
    colours = np.where(labels == -1, -1, (numbers - has_noise) % COLOURS)
    paths = [
        (_colour(colour), "".join(f"M{x} {y}h0" for x, y in own))
        for layer in range(LAYERS)
        for colour in np.unique(colours[layer::LAYERS])
        for own in [places[layer::LAYERS][colours[layer::LAYERS] == colour].tolist()]
    ]
    caption = f"{'All' if len(places) == sample.n_rows else f'{len(places):,} of'} "
    caption += f"{sample.n_rows:,} rows"
    legend = []
    if sample.labelled_by:
        caption += f", coloured by the labels of step {sample.labelled_by}"
        if len(names) - has_noise > COLOURS:
            caption += f". Its clusters share {COLOURS} colours"
        else:
            legend = [(_colour(n - has_noise), str(name)) for n, name in enumerate(names.tolist())]
    if far := len(is_shown) - len(places):
        caption += f". Far-off rows are left out: {far:,} in the sample"
    return Scatter(caption, paths, legend, round(np.clip(500 / max(len(places), 1) ** 0.5, 5, 16)))


def _colour(number: int) -> int | str:
    return NO_COLOUR if number < 0 else int(number)


def _is_inside(points: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(points).all(axis=1)
    if not is_finite.any():
        return is_finite
    low, high = np.percentile(points[is_finite], [1, 99], axis=0)
    reach = FENCE * (high - low).max() or np.inf
    return is_finite & ((low - reach <= points) & (points <= high + reach)).all(axis=1)


def _placed(points: np.ndarray) -> np.ndarray:
    """Centred, with one scale for both axes, and y upwards."""
    if not len(points):
        return points
    low, high, size = points.min(axis=0), points.max(axis=0), np.array([WIDTH, HEIGHT])
    unit = ((high - low) / (size - 2 * MARGIN)).max() or 1
    return (size / 2 + (points - (low + high) / 2) / unit * [1, -1]).round().astype(int)
