"""How the portable kernel divides a product. `benchmarks/sweep.py` times these rules against their alternatives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..._common.gpu import Gpu
from ..._common.integers import ceil_div, next_power_of_two
from ..._layouts import GROUP
from ..._operands import Grouping
from ..problem import Problem

# The tensor cores take no narrower factor on the right, and on Hopper no shorter one on the left.
MIN_ROWS = 16
MIN_COLUMNS = 64
# Up to so many rows are one tile, and split their groups alike, so a row's result does not depend on its batch.
FEW_ROWS = 64
# A split costs the time of a merge, so it must be worth some groups, and the last block must not have many to add.
MIN_SPLIT_GROUPS = 4
MAX_SPLITS = 8
# More stages keep more bytes in flight, but take shared memory from other blocks, and make the kernel longer.
MIN_STAGES = 3
MAX_STAGES = 12
# A multiprocessor has the registers for tiles of so many sums in all. Flatter tiles than 64 rows count as that.
RESIDENT_SUMS = 128 * 128
# A block needs about so much shared memory beside its stages: what the driver keeps, and room to rearrange vectors.
RESERVED = 2048
# So many tiles of rows run side by side, and share their reading of the weight.
BAND = 8


class Tiles(NamedTuple):
    block_m: int  # Rows of the input.
    block_n: int  # Columns of the result.
    splits: int
    stages: int


@dataclass(frozen=True)
class ProductConfig:
    block_m: int
    block_n: int
    splits: int
    stages: int
    transposed: bool
    warps: int
    band: int
    by_counts: bool
    by_offsets: bool
    expert_tile: int
    native_fp8: bool
    dependent_launch: bool


def _fills_the_gpu(problem: Problem, gpu: Gpu, block_m: int) -> bool:
    """Return whether every multiprocessor gets a tile of 128 columns."""
    return problem.row_tiles(block_m) * ceil_div(problem.columns, GROUP) >= gpu.multiprocessors


def _block_m(problem: Problem, gpu: Gpu) -> int:
    rows = problem.rows
    if problem.grouping is Grouping.OFFSETS:
        # An expert with more rows than a tile reads its weight again, so a tile has room for twice the mean.
        rows = 2 * ceil_div(rows, problem.experts)
    if rows > 2 * FEW_ROWS and _fills_the_gpu(problem, gpu, block_m=2 * FEW_ROWS):
        return 2 * FEW_ROWS
    return min(max(next_power_of_two(rows), MIN_ROWS), FEW_ROWS)


def _splits(problem: Problem, gpu: Gpu) -> int:
    """Split the groups only if the narrowest tiles would leave a quarter of the multiprocessors without work."""
    tiles = ceil_div(problem.rows, FEW_ROWS) * ceil_div(problem.columns, MIN_COLUMNS)
    if not problem.is_dense or 4 * tiles >= 3 * gpu.multiprocessors:
        return 1
    return max(min(2 * gpu.multiprocessors // tiles, problem.groups // MIN_SPLIT_GROUPS, MAX_SPLITS), 1)


def stages_for(block_m: int, block_n: int, resident: int, gpu: Gpu) -> int:
    """Return how many stages a block has room for, if `resident` blocks share a multiprocessor."""
    stage_bytes = (block_m + block_n) * GROUP + 8 * block_m
    buffers = (gpu.shared_memory // resident - RESERVED) // stage_bytes
    return buffers if gpu.has_async_products else buffers + 1  # Otherwise the last stage is in registers.


def plan(problem: Problem, gpu: Gpu) -> Tiles:
    """Return tiles that keep the most bytes in flight, with all blocks resident if they can be. Sweep: `tiles`."""
    block_m = _block_m(problem, gpu)
    splits = _splits(problem, gpu)
    row_tiles = problem.row_tiles(block_m)
    # Each tile of columns reads all its rows from the L2. Tall ones are worth wide ones, if those fill the GPU.
    is_wide = block_m >= FEW_ROWS and _fills_the_gpu(problem, gpu, block_m)
    block_n = GROUP if is_wide else MIN_COLUMNS
    blocks = row_tiles * ceil_div(problem.columns, block_n) * splits
    resident = min(ceil_div(blocks, gpu.multiprocessors), RESIDENT_SUMS // (max(block_m, FEW_ROWS) * block_n))
    while resident > 1 and stages_for(block_m, block_n, resident, gpu) < MIN_STAGES:
        resident -= 1
    return Tiles(
        block_m=block_m,
        block_n=block_n,
        splits=splits,
        stages=min(stages_for(block_m, block_n, resident, gpu), MAX_STAGES),
    )


def config_of(problem: Problem, gpu: Gpu) -> ProductConfig:
    tiles = plan(problem, gpu)
    # No split may be left without a group.
    tiles = tiles._replace(splits=ceil_div(problem.groups, ceil_div(problem.groups, tiles.splits)))
    return ProductConfig(
        **tiles._asdict(),
        transposed=tiles.block_m < MIN_COLUMNS,
        warps=4 * tiles.block_n // MIN_COLUMNS,
        band=BAND,
        by_counts=problem.grouping is Grouping.COUNTS,
        by_offsets=problem.grouping is Grouping.OFFSETS,
        expert_tile=next_power_of_two(problem.experts),
        native_fp8=gpu.has_fp8,
        dependent_launch=gpu.uses_dependent_launch,
    )
