# Generated from common/prepared.py by `scripts/run sync`. Edit that file, not this one.
"""The cache of prepared calls.

Checking and planning take longer than a small kernel spends on the GPU, so they are done once for each *signature*:
all that the checks and the plan may depend on, which leaves out at least the tensors' addresses and contents. Even
building a signature is slow, so an eager call first tries the *guards* of recent calls with the same *request*, which
is everything but the tensors.
"""

from __future__ import annotations

from itertools import count
from typing import Any, TypeVar

MAX_ENTRIES = 4096
# A guard takes longer to make than several signatures, so once a request has all that it may, only one miss in this
# many makes another. It is a prime, so that it does not keep in step with a model's layers.
MISSES_PER_GUARD = 61
# A call also gets a guard after this many misses in a row, which a model's layers have when the batch has changed.
STEADY_MISSES = 3

T = TypeVar("T")

# A signature gives its prepared call, and a request gives a tuple of guards, newest first. The parts that prepared
# calls share, such as launchers, are here too under keys of their own, so that one `clear` forgets everything.
known: dict[object, Any] = {}
_misses = count()


def remember(key: object, value: T) -> T:
    if len(known) >= MAX_ENTRIES:
        known.clear()
    known[key] = value
    return value


def wants_guard(request: object, call: object, limit: int) -> bool:
    """Return whether a prepared call that no guard matched should make one."""
    if len(known.get(request, ())) < limit:
        return True
    key = wants_guard, request
    latest, streak = known.get(key, (None, 0))
    streak = streak + 1 if call is latest else 1
    remember(key, (call, streak))
    return streak == STEADY_MISSES or next(_misses) % MISSES_PER_GUARD == 0


def add_guard(request: object, guard: object, limit: int) -> None:
    remember(request, (guard, *known.get(request, ())[: limit - 1]))
