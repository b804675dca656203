"""When the Hopper kernel runs, and on which tiles. `benchmarks/sweep.py` times the alternatives to these rules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..._common.gpu import Gpu
from ..._common.integers import ceil_div
from ..._layouts import GROUP
from ..._operands import Grouping
from ..problem import Problem

TILE = 128
CONSUMER_ROWS = 64
# Up to so many rows, the portable kernel reads a weight only once too, and has less padding to multiply.
MAX_PORTABLE_ROWS = 64
# A tile of one part takes more than half the time of a tile of two, since it reads two thirds as much.
NARROW_COST = 0.6
MAX_STAGES = 6
BARRIER_BYTES = 1024
# The blocks that run together cover about a square of the result, which has the least to read.
BAND = 16


class Tiles(NamedTuple):
    parts: int  # A work item has so many times 128 columns.
    staged_parts: int  # So many of a consumer's parts can be on their way out at once. Each takes room from the stages.
    band: int


@dataclass(frozen=True)
class HopperConfig:
    parts: int
    staged_parts: int
    band: int
    stages: int
    by_counts: bool
    block_m: int = TILE
    warps: int = 4
    dependent_launch: bool = True


def count_items(problem: Problem, parts: int) -> int:
    return problem.row_tiles(TILE) * ceil_div(problem.columns, parts * GROUP)


def is_faster(problem: Problem, gpu: Gpu) -> bool:
    """Return whether it beats the portable kernel, which has smaller tiles and can split a sum. Sweep: `family`."""
    if problem.grouping is Grouping.COUNTS:
        has_rows = problem.rows > TILE  # A capacity is seldom half used.
    else:
        has_rows = problem.rows > MAX_PORTABLE_ROWS * problem.experts
    return has_rows and 2 * count_items(problem, parts=1) > gpu.multiprocessors


def plan(problem: Problem, gpu: Gpu) -> Tiles:
    """Return wide tiles, unless their last wave would leave much of the GPU idle. Sweep: `hopper-tiles`."""
    narrow_waves, wide_waves = (ceil_div(count_items(problem, parts), gpu.multiprocessors) for parts in (1, 2))
    return Tiles(parts=1 if NARROW_COST * narrow_waves < wide_waves else 2, staged_parts=1, band=BAND)


def config_of(problem: Problem, gpu: Gpu) -> HopperConfig:
    tiles = plan(problem, gpu)
    staged_bytes = tiles.staged_parts * TILE * GROUP * problem.out_dtype.itemsize
    stage_bytes = (1 + tiles.parts) * TILE * GROUP
    return HopperConfig(
        **tiles._asdict(),
        stages=min((gpu.shared_memory - BARRIER_BYTES - staged_bytes) // stage_bytes, MAX_STAGES),
        by_counts=problem.grouping is Grouping.COUNTS,
    )
