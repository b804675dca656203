"""How the Hopper kernel divides a product. `benchmarks/sweep.py` times these rules against their alternatives."""

from __future__ import annotations

from dataclasses import dataclass

from ..._common.gpu import Gpu
from ..._common.integers import ceil_div, next_power_of_two
from ..._layouts import GROUP
from ..._operands import Grouping
from ..problem import Problem

FLAT = 64
TALL = 128


@dataclass(frozen=True)
class Tiling:
    tile_rows: int
    parts: int = 1
    splits: int = 1
    paired: bool = False
    stages: int = 0
    staged: int = 0
    band: int = 1
    prefetched_groups: int = 0
    trigger: int = 0
    overlaps: int = 0
    evicts_weight: int = 0
    limit: int = 0


def count_blocks(problem: Problem, tiling: Tiling) -> int:
    """Return the number of blocks that would each have one work item."""
    pair = 1 + tiling.paired
    items = problem.row_tiles(pair * tiling.tile_rows) * ceil_div(problem.columns, tiling.parts * GROUP)
    return items * pair * tiling.splits


def stages_for(tiling: Tiling, gpu: Gpu, resident: int) -> int:
    consumers = ceil_div(tiling.tile_rows, FLAT)
    room = (gpu.shared_memory + 1024) // resident - 1024 - 8 - tiling.staged * consumers * GROUP * GROUP
    return room // ((tiling.tile_rows + tiling.parts * GROUP) * GROUP + 32 + 4 * FLAT * consumers)


def is_faster(problem: Problem, gpu: Gpu) -> bool:
    return True


def plan(problem: Problem, gpu: Gpu) -> Tiling:
    from dataclasses import replace

    rows = problem.rows
    if problem.grouping is Grouping.OFFSETS:
        rows = 2 * ceil_div(rows, problem.experts)
    if problem.grouping is Grouping.COUNTS and rows <= TALL:
        rows = min(rows, FLAT)
    if rows <= FLAT:
        t = Tiling(tile_rows=max(next_power_of_two(rows), 8))
        if problem.is_dense:
            t = replace(t, splits=max(min(gpu.multiprocessors // count_blocks(problem, t), 8, problem.groups // 2), 1), prefetched_groups=4)
        return replace(t, stages=stages_for(t, gpu, 2))
    t = Tiling(TALL, staged=int(problem.out_dtype.itemsize == 2))
    if count_blocks(problem, t) > gpu.multiprocessors:
        t = replace(t, parts=2, paired=problem.is_dense and rows > TALL, band=8)
    elif problem.is_dense:
        t = replace(t, splits=max(min(gpu.multiprocessors // count_blocks(problem, t), 8, problem.groups // 2), 1))
    return replace(t, stages=stages_for(t, gpu, 1))
