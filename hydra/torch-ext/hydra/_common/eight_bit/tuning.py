# Generated from common/eight_bit/tuning.py by `scripts/run sync`. Edit that file, not this one.
"""The settings that do not depend on a geometry. The kernels' configs inherit them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantiseTuning:
    stages: int = 1  # Prefetching the next head to the L2 is faster than a pipeline through shared memory.
    warps: int = 8
    registers: int | None = 128  # Two blocks then fit on a multiprocessor.


@dataclass(frozen=True)
class AttentionTuning:
    stages: int = 4
