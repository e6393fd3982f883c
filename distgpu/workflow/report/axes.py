"""Place values along a side of a chart, and choose its ticks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

MOST_TICKS = 6


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    ticks: Sequence[float]
    is_logarithmic: bool = False
    names: Sequence[str] = ()
    """Of the ticks, if their values are not what they stand for."""

    @classmethod
    def linear(cls, label: str, low: float, high: float, least_step: float = 0) -> Self:
        """Widened to round numbers."""
        span = high - low or abs(high) / 10 or 1
        unit = max(10 ** math.floor(math.log10(span / MOST_TICKS)), least_step)
        step = next(unit * n for n in (1, 2, 5, 10) if span / (unit * n) < MOST_TICKS)
        # Rounded first, or 0.3 / 0.1 would fall short of 3.
        first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
        ticks = [step * n for n in range(min(first, last - 1), last + 1)]
        return cls(label, ticks[0], ticks[-1], ticks)

    @classmethod
    def counting(cls, label: str, first: int, last: int) -> Self:
        """From one whole number exactly to another."""
        last = max(last, first + 1)
        ticks = cls.linear(label, first, last, least_step=1).ticks
        inner = [tick for tick in ticks if first + (last - first) / 12 < tick <= last]
        return cls(label, first, last, [first, *inner])

    @classmethod
    def logarithmic(cls, label: str, low: float, high: float, base: int = 10) -> Self:
        first = math.floor(round(math.log(low, base), 9))
        last = max(math.ceil(round(math.log(high, base), 9)), first + 1)
        powers = range(first, last + 1, math.ceil((last - first) / (MOST_TICKS + 2)))
        ticks = [float(base) ** power for power in powers]
        return cls(label, float(base) ** first, float(base) ** last, ticks, is_logarithmic=True)

    def marks(self) -> Iterator[tuple[float, str]]:
        return zip(self.ticks, self.names or map(_short, self.ticks), strict=True)

    def share(self, value: float) -> float:
        """How far along it a value lies, from 0 to 1."""
        scale = math.log if self.is_logarithmic else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


def _short(value: float) -> str:
    for size, letter in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if max(size, 1e5) <= abs(value) < 1e3 * size:
            return f"{value / size:.3g}{letter}"
    return f"{value:,.6g}".replace("e-0", "e-")
