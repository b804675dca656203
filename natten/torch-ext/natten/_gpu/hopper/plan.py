"""When the warp-specialised kernels are the faster ones, and what they are compiled for. The rules are from H100s.

A rule that names a sweep is timed against its alternative by `python natten/benchmarks/sweep.py NAME`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..._common.dims import Dim
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div
from ..problem import LARGE_WINDOW, Call, Problem
from ..shapes import Shape
from ..tiling import best_tiling

SMALLEST_SCALE = 2.0**-126  # It is still positive in fp32.
# A work item has this many rows.
TILE = 128
# Each of the two consumers takes this many of them.
ROWS = 64
# This share of the boxes' rows, over all waves of blocks, must be real.
MIN_OCCUPANCY = 0.7
# A box may sweep this many times the columns of the portable kernels' smaller ones.
MAX_WASTE = 1.25
# With a smaller share of unmasked boxes, the portable forward kernel's cheaper masks win.
MIN_UNCUT = 0.15
# Each block must sweep this many columns in all, to pay for encoding tensor maps on the host.
MIN_COLUMNS = 4000
# A forward pass with fewer keys in its window stays with the portable kernel's smaller boxes.
MIN_WINDOW = 512


@dataclass(frozen=True)
class HopperConfig:
    rank: int
    strides: tuple[int, ...]
    causal: tuple[bool, ...]
    transposed: bool  # This is the backward pass, whose rows are keys.
    group: int
    rows: Shape
    columns: Shape
    block_n: int  # A box of columns has this many tokens.
    qk: Dim
    v: Dim
    order: tuple[int, ...]  # The work items run through the axes in this order, fastest first.
    stages: int = 2
    pass_rows: int = 32  # A block of the kernels before and after the backward one takes this many rows.
    dependent_launch: bool = True


def why_not(call: Call, problem: Problem, backward: bool) -> str | None:
    """Return the reason to leave a pass to the portable kernels, if there is one."""
    inputs = call.inputs
    widths = (128,) if backward else (128, 256)
    if not call.gpu.is_hopper:
        return "the GPU is not a Hopper"
    if problem.element_size != 2:
        return "they take only bf16 and fp16"
    if problem.dims not in zip(widths, widths):
        return f"they need the same head dim for keys and values, and one of {list(widths)}"
    if problem.has_score_options or problem.dilated or problem.packed or inputs.extra_k is not None:
        return "they take no bias, padding, circular axis, dilation, packed sequences or additional keys"
    if call.spec.scale < SMALLEST_SCALE:
        return "they need a positive scale"
    if not problem.mappable:
        return "a tensor is empty, broadcast or not aligned to 16 bytes, so no tensor map describes it"
    if call.deterministic:
        return "they add up gradients in any order, and these must repeat bit for bit"
    rows = inputs.k if backward else inputs.q
    columns = inputs.q if backward else inputs.k
    if not pays(problem, config_of(problem, backward), call.gpu, rows.shape[:-1], columns.shape[1:-2]):
        return "the window or the grid is too small for their large boxes, or too many of those would be masked"
    return None


def config_of(problem: Problem, backward: bool) -> HopperConfig:
    axes = problem.axes
    qk_dim, v_dim = problem.dims
    columns = ROWS if backward or max(qk_dim, v_dim) == 256 else TILE
    tiling = best_tiling(axes, TILE, columns, backward)
    order = list(reversed(range(len(axes))))
    if backward:  # Boxes within one stride sweep the same queries. Side by side, they share them through the L2.
        order.sort(key=lambda at: -max(axes[at].stride // tiling.rows[at], 1))
    return HopperConfig(
        rank=len(axes),
        strides=tuple(axis.stride for axis in axes),
        causal=tuple(axis.causal for axis in axes),
        transposed=backward,
        group=problem.group,
        rows=Shape.of(tiling.rows),
        columns=Shape.of(tiling.columns, "never" if tiling.exact else "edges"),
        block_n=columns,
        qk=Dim.padded(qk_dim),
        v=Dim.padded(v_dim),
        order=tuple(order),
    )


def pays(problem: Problem, config: HopperConfig, gpu: Gpu, shape: Sequence[int], column_grid: Sequence[int]) -> bool:
    """Return whether the faster inner loop outweighs the work that larger boxes waste.

    `shape` is the rows' `[batch, *grid, heads]`. Sweeps: `forward-family` and `backward-family`.
    """
    batch, *row_grid, heads = shape
    ours = best_tiling(problem.axes, TILE, config.block_n, config.transposed)
    portable = best_tiling(problem.axes, ROWS, ROWS, config.transposed)
    items = batch * heads * math.prod(map(ceil_div, row_grid, ours.rows))
    waves = ceil_div(items, gpu.multiprocessors)
    occupied = math.prod(shape) >= MIN_OCCUPANCY * waves * gpu.multiprocessors * TILE
    wasteful = ours.visited > MAX_WASTE * portable.visited
    if wasteful or not occupied:
        return False
    window = math.prod(min(axis.window, length) for axis, length in zip(problem.axes, column_grid))
    if config.transposed:
        return window >= LARGE_WINDOW
    return window >= MIN_WINDOW and ours.uncut >= MIN_UNCUT and waves * window >= MIN_COLUMNS
