"""The statistics behind the report."""

import random
import runpy

import pytest
from loading import PROJECT

if not (PROJECT / "benchmarks").is_dir():
    pytest.skip("kernel-builder does not copy the benchmarks", allow_module_level=True)
intervals = runpy.run_path(str(PROJECT / "benchmarks" / "intervals.py"))
estimate, confidence = intervals["estimate"], intervals["confidence"]
interleave = runpy.run_path(str(PROJECT / "benchmarks" / "rounds.py"))["interleave"]


@pytest.mark.parametrize(
    ("count", "low", "level"), [(1, 1, 0), (5, 1, 30 / 32), (6, 1, 62 / 64), (9, 2, 492 / 512), (100, 40, 0.9648)]
)
def test_the_ranks_are_the_sign_tests(count, low, level):
    assert estimate(range(count, 0, -1)) == ((count + 1) / 2, low, count + 1 - low)
    assert confidence(count) == pytest.approx(level, abs=1e-4)


@pytest.mark.parametrize("count", [5, 9, 30])
def test_intervals_hold_the_median_as_often_as_they_claim(count):
    draws = random.Random(count)
    found = [estimate(draws.lognormvariate(0, 2) for _ in range(count)) for _ in range(3000)]
    assert sum(low <= 1 <= high for _, low, high in found) / len(found) == pytest.approx(confidence(count), abs=0.015)


def test_overlap():
    first, second, third = estimate([1, 2]), estimate([2, 3]), estimate([2.5, 9])
    assert first.overlaps(second) and second.overlaps(third)
    assert not first.overlaps(third) and not third.overlaps(first)


def test_interleaving_cancels_drift():
    random.seed(0)
    clock = iter(range(10**6))  # Every sample takes 0.01 longer than the one before.
    rounds = interleave({name: lambda cost=cost: cost + next(clock) / 100 for name, cost in (("a", 1), ("b", 3))}, 99)
    difference = estimate(times["b"] - times["a"] for times in rounds)
    assert difference == pytest.approx((2, 2, 2), abs=0.011) and difference.low < 2 < difference.high
