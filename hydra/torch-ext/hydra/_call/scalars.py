"""Checks of the arguments that are no tensors. Dynamo must be able to trace them."""

from __future__ import annotations

from numbers import Integral, Real

import torch

from .arguments import UNBOUNDED

FLOAT32_MIN = 1.2e-38
FLOAT32_MAX = 3.4e38


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return value


def count(name: str, value: int, least: int) -> int:
    """Check an integer, and return it as an int of at most `UNBOUNDED`."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an int, got {type(value).__name__}")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return min(value, UNBOUNDED)


def bound(name: str, value: int) -> int:
    """Check a count that is not negative, unless it is being traced and may be known only when the graph runs."""
    if torch.compiler.is_compiling() or isinstance(value, torch.SymInt):
        return value
    return count(name, value, 0)


def number(name: str, value: float) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -FLOAT32_MAX < value < FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(value)


def positive(name: str, value: float | None, default: float) -> float:
    if value is None:
        return default
    value = number(name, value)
    if value < FLOAT32_MIN:
        raise ValueError(f"{name} must be positive, got {value}")
    return value
