"""Medians with confidence intervals that assume only independent samples. Host times are far from normal."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    median: float
    low: float
    high: float

    def overlaps(self, other: "Estimate") -> bool:
        return self.low <= other.high and other.low <= self.high

    def show(self, digits: int = 2) -> str:
        return f"{self.median:z.{digits}f} [{self.low:z.{digits}f}, {self.high:z.{digits}f}]"


def estimate(samples: Iterable[float]) -> Estimate:
    """The interval runs from one sample to another. `confidence` is the chance that it holds the true median."""
    ordered = sorted(samples)
    dropped = _dropped(len(ordered))
    return Estimate(statistics.median(ordered), ordered[dropped], ordered[-1 - dropped])


def confidence(count: int) -> float:
    """At least `CONFIDENCE` from 6 samples on."""
    return _coverage(count, _dropped(count))


def _dropped(count: int) -> int:
    """How many samples can be left out at each end."""
    dropped = 0
    while _coverage(count, dropped + 1) >= CONFIDENCE:
        dropped += 1
    return dropped


def _coverage(count: int, dropped: int) -> float:
    """The interval misses if at most `dropped` samples fall on one side of the median, each as by a coin's toss."""
    return 1 - 2 * sum(math.comb(count, below) for below in range(dropped + 1)) / 2**count
