"""When the warp-specialised kernels are the faster ones, and what they are compiled for. The rules are from H100s."""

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
class HopperConfig:
    rank: int
    strides: tuple[int, ...]
    causal: tuple[bool, ...]
    transposed: bool  # the backward pass, whose rows are keys
    group: int
    rows: Shape
    columns: Shape
    block_n: int  # tokens in a box of columns
    qk: Dim
    v: Dim
    order: tuple[int, ...]  # of the axes among the work items, fastest first
    stages: int = 2
    pass_rows: int = 32  # for a block of the kernels before and after the backward one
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
    if problem.options or problem.dilated or problem.packed or inputs.extra_k is not None:
        return "they take no bias, padding, circular axis, dilation, packed sequences or additional keys"
    if call.spec.scale < SMALLEST_SCALE:
        return "they need a positive scale"
    if not problem.mappable:
        return "a tensor is empty, broadcast or not aligned to 16 bytes, so no tensor map describes it"
    if call.deterministic:
        return "they add up gradients in any order, and these must repeat bit for bit"
    rows, columns = (inputs.k, inputs.q) if backward else (inputs.q, inputs.k)
    if not pays(problem, config_of(problem, backward), call.gpu, rows.shape[:-1], columns.shape[1:-2]):
        return "the window or the grid is too small for their large boxes, or too many of those would be masked"
    return None


def config_of(problem: Problem, backward: bool) -> HopperConfig:
    axes = problem.axes
    qk_dim, v_dim = problem.dims
    columns = ROWS if backward or max(qk_dim, v_dim) == 256 else TILE
    tiling, order = best_tiling(axes, TILE, columns, backward), list(reversed(range(len(axes))))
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


def pays(problem: Problem, config: HopperConfig, gpu: Gpu, shape: Sequence[int], columns: Sequence[int]) -> bool:
    """`shape` is the rows' `[batch, *grid, heads]`, and `columns` the other side's grid."""
    ours = best_tiling(problem.axes, TILE, config.block_n, config.transposed)
    portable = best_tiling(problem.axes, ROWS, ROWS, config.transposed)
    items = shape[0] * shape[-1] * math.prod(map(ceil_div, shape[1:-1], ours.rows))
    waves = ceil_div(items, gpu.multiprocessors)
    occupied = math.prod(shape) >= MIN_OCCUPANCY * waves * gpu.multiprocessors * TILE
    if not occupied or ours.visited > MAX_WASTE * portable.visited:
        return False
    window = math.prod(min(axis.window, length) for axis, length in zip(problem.axes, columns))
    if config.transposed:
        return window >= LARGE_WINDOW
    return window >= MIN_WINDOW and ours.uncut >= MIN_UNCUT and waves * window >= MIN_COLUMNS
