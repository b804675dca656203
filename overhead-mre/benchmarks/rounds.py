"""Timing several things in turns."""

import random
from collections.abc import Callable, Mapping
from typing import TypeVar

Key = TypeVar("Key")


def interleave(samplers: Mapping[Key, Callable[[], float]], rounds: int) -> list[dict[Key, float]]:
    """One sample of each in every round, so that drift hits all alike, in an order that favours none."""
    return [{key: samplers[key]() for key in random.sample(list(samplers), len(samplers))} for _ in range(rounds)]
