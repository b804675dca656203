"""When the warp-specialised kernels are the faster ones, and what they are compiled for. The rules are from H100s."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ._plan import Shape
from ._problem import Axis, ceil_div
from ._tiling import best_tiling
from ._tuning import LARGE_WINDOW, Gpu, Problem

# A work item's rows, and each consumer's share of them.
TILE, ROWS = 128, 64
# The share of the boxes' rows, over all waves of blocks, that must be real.
MIN_OCCUPANCY = 0.7
# How many more columns a box may sweep than the portable kernels' smaller ones.
MAX_WASTE = 1.25
# With fewer unmasked boxes, the portable forward kernel's cheaper masks win.
MIN_UNCUT = 0.15
# Columns that each block must sweep in all, to pay for encoding tensor maps on the host.
MIN_COLUMNS = 4000
MIN_WINDOW = 512


@dataclass(frozen=True)
class Variant:
    rank: int
    strides: tuple[int, ...]
    causal: tuple[bool, ...]
    transposed: bool  # the backward pass, whose rows are keys
    group: int
    rows: Shape
    columns: Shape
    block_n: int  # tokens in a box of columns
    block_d: int
    order: tuple[int, ...]  # of the axes among the work items, fastest first
    stages: int = 2
    pass_rows: int = 32  # for a block of the kernels before and after the backward one
    dependent_launch: bool = True


def plan(problem: Problem, backward: bool, gpu: Gpu, q_shape: Sequence[int], k_shape: Sequence[int]) -> Variant | None:
    plain = problem.mappable and problem.element_size == 2 and not (problem.dilated or problem.packed)
    widths = (128,) if backward else (128, 256)
    if gpu.capability != (9, 0) or not plain or problem.dims not in zip(widths, widths):
        return None
    variant = variant_of(problem.axes, problem.group, problem.dims[0], backward)
    rows, columns = (k_shape, q_shape) if backward else (q_shape, k_shape)
    return variant if pays(problem, variant, gpu, rows[:-1], columns[1:-2]) else None


def variant_of(axes: tuple[Axis, ...], group: int, width: int, backward: bool) -> Variant:
    columns = ROWS if backward or width == 256 else TILE
    tiling, order = best_tiling(axes, TILE, columns, backward), list(reversed(range(len(axes))))
    if backward:  # Boxes within one stride sweep the same queries. Side by side, they share them through the L2.
        order.sort(key=lambda at: -max(axes[at].stride // tiling.rows[at], 1))
    return Variant(
        rank=len(axes),
        strides=tuple(axis.stride for axis in axes),
        causal=tuple(axis.causal for axis in axes),
        transposed=backward,
        group=group,
        rows=Shape.of(tiling.rows),
        columns=Shape.of(tiling.columns, "never" if tiling.exact else "edges"),
        block_n=columns,
        block_d=width,
        order=tuple(order),
    )


def pays(problem: Problem, variant: Variant, gpu: Gpu, shape: Sequence[int], columns: Sequence[int]) -> bool:
    """`shape` is the rows' `[batch, *grid, heads]`, and `columns` the other side's grid."""
    ours = best_tiling(problem.axes, TILE, variant.block_n, variant.transposed)
    portable = best_tiling(problem.axes, ROWS, ROWS, variant.transposed)
    items = shape[0] * shape[-1] * math.prod(map(ceil_div, shape[1:-1], ours.rows))
    waves = ceil_div(items, gpu.multiprocessors)
    occupied = math.prod(shape) >= MIN_OCCUPANCY * waves * gpu.multiprocessors * TILE
    if not occupied or ours.visited > MAX_WASTE * portable.visited:
        return False
    window = math.prod(min(axis.window, length) for axis, length in zip(problem.axes, columns))
    if variant.transposed:
        return window >= LARGE_WINDOW
    return window >= MIN_WINDOW and ours.uncut >= MIN_UNCUT and waves * window >= MIN_COLUMNS
