"""NATTEN's `kernel_schedule`, which only tunes its own Hopper kernels, and so is only checked."""

from __future__ import annotations

from enum import Enum
from typing import Any, Optional, Union


class KernelSchedule(Enum):
    """The members of NATTEN's enum of this name."""

    NonPersistent = 0
    WarpSpecializedCooperative = 1
    WarpSpecializedPingpong = 2


Schedule = Optional[Union[str, Enum]]

SHORT_NAMES = ("non", "coop", "pp")
MEMBERS = tuple(member.name for member in KernelSchedule)


def check_schedule(schedule: Any) -> None:
    """Accept a short name, or a member of this enum or of NATTEN's own, which is known by its names alone."""
    if schedule is None or (isinstance(schedule, str) and schedule in SHORT_NAMES):
        return
    if not (isinstance(schedule, Enum) and schedule.name in MEMBERS):
        raise ValueError(f"kernel_schedule must be None, a KernelSchedule or one of {SHORT_NAMES}, got {schedule!r}")
