# Generated from common/families.py by `scripts/run sync`. Edit that file, not this one.
"""Kernel families: what one answers when it is asked to prepare a call, and the switch that prints the choice."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple

from . import PACKAGE

PRINT_PLANS = f"{PACKAGE.upper()}_PRINT_PLANS"

Run = Callable[..., Any]


class Accepted(NamedTuple):
    family: str
    configs: Sequence[Any]  # What each of its main kernels is compiled for.
    run: Run


class Declined(NamedTuple):
    family: str
    reason: str


def lazily(prepare: Run) -> Run:
    """Return a function that calls `prepare` with its first arguments, and leaves all calls to the result."""
    run = None

    def run_prepared(*arguments: Any) -> Any:
        nonlocal run
        if run is None:
            run = prepare(*arguments)
        return run(*arguments)

    return run_prepared


def report(operation: str, chosen: Accepted, *others: Declined) -> None:
    """Print a choice to stderr if the environment asks for it, unless the same one was printed before."""
    if os.environ.get(PRINT_PLANS, "0") in ("", "0"):
        return
    lines = [f"{PACKAGE} {operation}: the {chosen.family} kernels"]
    lines += [f"  not the {other.family} kernels: {other.reason}" for other in others]
    for config in chosen.configs:
        settings = " ".join(f"{name}={value}" for name, value in asdict(config).items() if value)
        lines.append(f"  {settings}")
    _print_once("\n".join(lines))


@cache
def _print_once(text: str) -> None:
    print(text, file=sys.stderr)
