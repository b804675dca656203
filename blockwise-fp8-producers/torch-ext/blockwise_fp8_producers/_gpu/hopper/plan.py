"""How the Hopper kernel divides a product. `benchmarks/sweep.py` times these rules against their alternatives."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ..._common.gpu import Gpu
from ..._common.integers import ceil_div, next_power_of_two
from ..._layouts import GROUP
from ..._operands import Grouping
from ..problem import Problem

# A flat tile has from 8 to 64 rows, and two of its blocks fit a multiprocessor. A tall one has one to itself.
MIN_ROWS = 8
FLAT_ROWS = 64
TALL_ROWS = 128
# Blocks that split a tile's groups form a cluster of at most 8. Each needs enough groups to pay for the merge.
SPLITS = (1, 2, 4, 8)
MIN_SPLIT_GROUPS = 4
# A cluster's blocks must lie in one part of the GPU, so those of more than two leave some multiprocessors unused.
CLUSTERED_SHARE = 0.9
# From this many waves on, the GPU is at its power limit, where pairs gain more by reading less than waiting costs.
PAIRED_WAVES = 3
# An expert with more rows than a tile reads its weight again, so tiles leave room for a routing that is uneven.
MIN_EXPERT_ROWS = 32
# The blocks that run together cover about a square of the result, which has the least to read.
BAND = 16
# While the previous kernel ends, there is time to read this many groups for each block.
PREFETCHED_GROUPS = 2
# `Room` in csrc/hopper/shape.h lays out the shared memory. These bound what it needs beside the tiles.
STAGED_BYTES = 32768
SCALES_AND_BARRIERS_BYTES = 552  # For each stage.
RESERVED_BYTES = 1024  # The driver keeps these for each block.


class Cost(NamedTuple):
    """A multiprocessor's microseconds, on an H200."""

    group: float
    item: float  # This is for the rest of a work item.
    merge: float = 0.0


# A key has a tile's rows and parts.
COSTS = {(FLAT_ROWS, 1): Cost(0.28, 0.5, 2.0), (TALL_ROWS, 1): Cost(0.38, 0.8, 2.6), (TALL_ROWS, 2): Cost(0.69, 1.4)}


class Shape(NamedTuple):
    tile_rows: int
    parts: int = 1  # A work item has this many times 128 columns.
    splits: int = 1
    paired: bool = False  # Two blocks take tiles of rows side by side, and each loads half of the weight for both.


@dataclass(frozen=True)
class Tiling:
    tile_rows: int
    parts: int
    splits: int
    paired: bool
    stages: int
    staged: bool  # Results leave through shared memory, while the next item is multiplied.
    band: int
    prefetched_groups: int
    evicts_weight: bool  # The L2 drops the weight first, and so keeps the results and what other kernels will read.
    signals_early: bool  # The next kernel may start when the last load has, and need not wait for the last product.


def count_blocks(problem: Problem, shape: Shape | Tiling) -> int:
    """Return the number of blocks that would each have one work item."""
    pair = 1 + shape.paired
    items = problem.row_tiles(pair * shape.tile_rows) * ceil_div(problem.columns, shape.parts * GROUP)
    return items * pair * shape.splits


def grid_of(problem: Problem, tiling: Tiling, resident: int) -> int:
    """Return how many blocks to launch, if the GPU holds `resident`. Without splits, each takes item after item."""
    blocks = count_blocks(problem, tiling)
    if tiling.splits > 1:
        return blocks
    if problem.is_dense and problem.rows <= FLAT_ROWS:
        # All take equally many, since a last round of only a few blocks could not keep the memory busy.
        return ceil_div(blocks, ceil_div(blocks, resident))
    return min(blocks, resident)


def can_split(problem: Problem, shape: Shape, gpu: Gpu, blocks_per_multiprocessor: float) -> bool:
    """Return whether each split has enough groups, and the grid is small enough to run at once."""
    has_groups = problem.groups >= MIN_SPLIT_GROUPS * shape.splits
    fits = count_blocks(problem, shape) <= blocks_per_multiprocessor * gpu.multiprocessors
    return shape.splits == 1 or (has_groups and fits)


def _flat_rows(rows: int) -> int:
    return min(max(next_power_of_two(rows), MIN_ROWS), FLAT_ROWS)


def _shape_for_few_rows(problem: Problem, gpu: Gpu) -> Shape:
    """Reading the weight takes all the time. The splits do not depend on the rows, so no row's result does."""
    shapes = [Shape(_flat_rows(problem.rows), splits=splits) for splits in reversed(SPLITS)]
    return next(shape for shape in shapes if can_split(problem, shape, gpu, blocks_per_multiprocessor=1))


def _waves(problem: Problem, shape: Shape, gpu: Gpu) -> int:
    return ceil_div(count_blocks(problem, shape), gpu.multiprocessors)


def _cost(problem: Problem, shape: Shape, gpu: Gpu) -> float:
    cost = COSTS[shape.tile_rows, shape.parts]
    item = cost.group * ceil_div(problem.groups, shape.splits) + cost.item + cost.merge * (shape.splits > 1)
    return _waves(problem, shape, gpu) * item


def _shape_for_many_rows(problem: Problem, gpu: Gpu) -> Shape:
    """Large tiles have the least to read, but their last wave may leave much of the GPU idle."""
    wide = Shape(TALL_ROWS, parts=2)
    pairs_up = problem.row_tiles(TALL_ROWS) % 2 == 0 and _waves(problem, wide, gpu) >= PAIRED_WAVES
    shapes = [wide._replace(paired=pairs_up)]
    for tile_rows, splits in product((FLAT_ROWS, TALL_ROWS), SPLITS[:-1]):
        shape = Shape(tile_rows, splits=splits)
        if can_split(problem, shape, gpu, blocks_per_multiprocessor=CLUSTERED_SHARE if splits > 2 else 1):
            shapes.append(shape)
    return min(shapes, key=lambda shape: _cost(problem, shape, gpu))


def _shape_for_experts(problem: Problem, gpu: Gpu) -> Shape:
    rows = min(max(2 * _usual_rows(problem), MIN_EXPERT_ROWS), problem.rows)
    if rows <= FLAT_ROWS:
        return Shape(_flat_rows(rows))
    return min((Shape(TALL_ROWS, parts) for parts in (2, 1)), key=lambda shape: _cost(problem, shape, gpu))


def _usual_rows(problem: Problem) -> int:
    """Return how many rows a weight is likely to have. A capacity is seldom more than half used."""
    if problem.grouping is Grouping.COUNTS:
        return ceil_div(problem.rows, 2)
    return ceil_div(problem.rows, problem.experts)


def shape_of(problem: Problem, gpu: Gpu) -> Shape:
    """Sweep: `hopper-shape`."""
    if not problem.is_dense:
        return _shape_for_experts(problem, gpu)
    return _shape_for_few_rows(problem, gpu) if problem.rows <= FLAT_ROWS else _shape_for_many_rows(problem, gpu)


def most_stages(shape: Shape | Tiling, staged: bool, gpu: Gpu) -> int:
    resident = 1 if shape.tile_rows == TALL_ROWS else 2
    room = (gpu.shared_memory + RESERVED_BYTES) // resident - RESERVED_BYTES - staged * STAGED_BYTES
    return room // ((shape.tile_rows + shape.parts * GROUP) * GROUP + SCALES_AND_BARRIERS_BYTES)


def _stages(problem: Problem, shape: Shape, staged: bool, gpu: Gpu) -> int:
    """A flat tile takes few, since loads beyond those that keep the memory busy only queue, and delay the first."""
    most = most_stages(shape, staged, gpu)
    if shape.tile_rows == TALL_ROWS:
        return most
    if shape.splits > 1:
        return 4  # The merge of 8 splits needs the room of that many.
    return 3 if count_blocks(problem, shape) > gpu.multiprocessors else min(most, 5)


def plan(problem: Problem, gpu: Gpu) -> Tiling:
    """Sweep: `hopper-tiling`."""
    shape = shape_of(problem, gpu)
    staged = shape.tile_rows == TALL_ROWS and shape.splits == 1 and problem.out_dtype.itemsize == 2
    row_tiles = ceil_div(_usual_rows(problem), shape.tile_rows)
    return Tiling(
        **shape._asdict(),
        stages=_stages(problem, shape, staged, gpu),
        staged=staged,
        band=ceil_div(min(row_tiles, BAND), 1 + shape.paired),
        prefetched_groups=PREFETCHED_GROUPS,
        evicts_weight=problem.is_dense and row_tiles == 1,
        # With more rows, or without splits, the next kernel's blocks would crowd onto the first free multiprocessors.
        signals_early=shape.splits > 1 and shape.tile_rows <= 2 * MIN_ROWS,
    )
