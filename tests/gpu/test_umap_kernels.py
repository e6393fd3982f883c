"""UMAP's operations on both backends, against their definitions in float64."""

import dask.config
import numpy as np
import pytest
from numpy.testing import assert_allclose

from distgpu.backend.arrays import to_host
from distgpu.backend.select import get_backend
from distgpu.backend.umap import GOLDEN, INCREMENT, MULTIPLIER, Forces, Pulls
from tests.oracles import gaussian

FORCES = Forces(a=1.5, b=0.9, pull=2.0, push=1.25, rate=0.05)


def call(name, *args):
    backend = get_backend(dask.config.get("distgpu.backend"))

    def moved(arg):
        if isinstance(arg, Pulls):
            return Pulls(*map(moved, arg))
        return arg if isinstance(arg, int) else backend.asarray(arg)

    return to_host(getattr(backend.umap, name)(*map(moved, args)))


def moved_alone(place, others, columns, marks, pace, key, left=3):
    a, b, pull, push, rate = FORCES
    bits = (int(key) + left * GOLDEN) % 2**32
    state, rate = bits ^ bits >> 15, rate * left * pace
    for draw in range(2):
        away = place - others[columns[np.searchsorted(marks, draw + bits / 2**32)]]
        if square := away @ away:
            slope = -2 * a * b * square ** (b - 1) / (1 + a * square**b)
            place = place + (slope * away).clip(-4, 4) * rate * pull
        for _ in range(2):
            state = (state * MULTIPLIER + INCREMENT) % 2**32
            away = place - others[state * len(others) >> 32]
            slope = 2 * b * push / (1e-3 + away @ away) / (1 + a * (away @ away) ** b)
            place = place + (slope * away).clip(-4, 4) * rate
    return place


def test_bandwidths_make_the_weights_sum_to_the_log_of_the_width(both):
    gaps = np.sort(abs(gaussian(70, 6))) * np.geomspace(1e-3, 1, 70, dtype=np.float32)[:, None]
    gaps[0, -1] = np.inf
    for widths in both(call, "bandwidths", gaps):
        assert_allclose(np.exp(-gaps[:, 1:] / widths[:, None]).sum(axis=1), np.log2(6), atol=2e-5)


@pytest.mark.parametrize("width", [2, 11])
def test_an_epoch_moves_each_row_by_itself(both, width):
    random, places, others = (
        np.random.default_rng(0),
        gaussian(20, width),
        gaussian(50, width, seed=1),
    )
    columns = [random.permutation(50)[: 1 + 2 * row].astype(np.int32) for row in range(20)]
    marks = [np.append(np.sort(random.uniform(0, 2, len(own) - 1)), 2) for own in columns]
    paces, keys = random.random(20, np.float32), random.integers(2**32, size=20, dtype=np.uint32)
    places[0] = others[columns[0][0]]
    offsets, forces = np.arange(21) ** 2, np.array(FORCES, np.float32)
    pulls = Pulls(
        offsets, np.concatenate(columns), np.concatenate(marks, dtype="f4"), paces, keys, 2
    )
    rows = zip(places.astype(float), columns, marks, paces, keys, strict=True)
    expected = [moved_alone(place, others, *rest) for place, *rest in rows]
    for found in both(call, "epoch", places, others, pulls, forces, 2, 3):
        assert_allclose(found, expected, atol=1e-4)
