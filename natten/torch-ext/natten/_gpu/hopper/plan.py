"""When the warp-specialised kernels are the faster ones, and what they are compiled for.

A rule that names a sweep is timed against its alternative by `python natten/benchmarks/sweep.py NAME`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from ..._call.arguments import Axis
from ..._common.dims import Dim
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div
from ..._common.parameters import INT32_LIMIT
from ..layouts import alignment_of
from ..problem import Call, Problem
from ..shapes import Shape
from ..tiling import best_tiling

# A work item has this many rows.
TILE = 128
# Each of the two consumers takes this many of them.
ROWS = 64
# A tile's rows are swizzled in runs of 64 dims, and a product has up to 256 columns.
MIN_DIM = 64
MAX_DIM = 256
# With wider tiles, a consumer has registers neither for the fused backward pass nor for `TILE` columns of scores.
NARROW_DIM = 128
# The backward kernel reorders the dims of its sums within runs of so many.
SHUFFLED_DIMS = 32
# Beside its tiles, a sweep keeps barriers, tickets and summaries in shared memory.
SMALL_BUFFER_BYTES = 3072
# This share of the boxes' rows, over all waves of blocks, must be real.
MIN_OCCUPANCY = 0.7
# With a smaller share of unmasked boxes, the portable forward kernel's cheaper masks win.
MIN_UNCUT = 0.15
# With less than this share, the cost of the masks counts for more than that of branching around them.
MOSTLY_CUT = 0.5
# Each block must sweep this many columns in all, to pay for encoding tensor maps on the host.
MIN_COLUMNS = 4000


class Limits(NamedTuple):
    """How far the kernels' lead over the portable ones reaches, for some head dims."""

    window: float  # A window with fewer keys stays with the portable kernels' smaller boxes.
    waste: float = 1.25  # A box may sweep this many times the columns of those.


@dataclass(frozen=True)
class HopperConfig:
    rank: int
    strides: tuple[int, ...]
    causal: tuple[bool, ...]
    shifted: bool  # The queries are only a stretch of the keys' grid.
    dilated: bool
    transposed: bool  # This is the backward pass, whose rows are keys.
    group: int
    rows: Shape
    columns: Shape
    block_n: int  # A box of columns has this many tokens.
    qk: Dim
    v: Dim
    sums_dim: int  # The width of the fp32 sums for the queries' gradients.
    order: tuple[int, ...]  # The work items run through the axes in this order, fastest first.
    by_axis: bool = False  # A box gets a mask for each axis that cuts it, and not one for all.
    stages: int = 2
    pass_rows: int = 32  # A block of the kernels before and after the backward one takes this many rows.
    dependent_launch: bool = True


@dataclass(frozen=True)
class SweepConfig(HopperConfig):
    """The further fields are those of `_common.hopper.sweeps`."""

    holds_keys: bool = False
    sums_qk: bool = False
    sums_v: bool = False
    v_stages: int = 2
    block_m: int = TILE
    consumer_registers: int = 232
    frugal: bool = False


def why_not(call: Call, problem: Problem, backward: bool) -> str | None:
    """Return the reason to leave a pass to the portable kernels, if there is one."""
    inputs = call.inputs
    tensors = [x for x in (inputs.q, inputs.k, inputs.v, inputs.extra_k, inputs.extra_v) if x is not None]
    if not call.gpu.is_hopper:
        return "the GPU is not a Hopper"
    if problem.element_size != 2:
        return "they take only bf16 and fp16"
    if min(problem.dims) < MIN_DIM or max(problem.dims) > MAX_DIM:
        return f"they need head dims from {MIN_DIM} to {MAX_DIM}"
    if problem.biased or problem.packed or problem.sized:
        return "they take no bias, packed sequences or grid sizes"
    if not all(map(_has_equal_groups, call.spec.axes, inputs.q.shape[1:], inputs.k.shape[1:])):
        return "a dilated axis must be a multiple of its dilation long, and a dilated or circular one hold all queries"
    if call.spec.scale < 0:
        return "they need a positive scale"
    if not all(map(_is_mappable, tensors)):
        return "a tensor is empty, huge, broadcast over its grid or not aligned to 16 bytes, so no tensor map fits it"
    if call.deterministic and fuses(problem):
        return "they add up gradients in any order, and these must repeat bit for bit"
    rows = inputs.k if backward else inputs.q
    columns = inputs.q if backward else inputs.k
    if not pays(problem, config_of(call, problem, backward), call.gpu, rows.shape[:-1], columns.shape[1:-2]):
        return "the window or the grid is too small for their large boxes, or too many of those would be masked"
    return None


def _has_equal_groups(axis: Axis, queries: int, keys: int) -> bool:
    if axis.dilation == 1 and not axis.circular:
        return True
    return queries == keys >= axis.reach and keys % axis.dilation == 0


def _is_mappable(x: Tensor) -> bool:
    """Return whether `maps.box_map` can describe `x`, and the backward pass's contiguous buffers for its rows."""
    steps = [stride for length, stride in zip(x.shape[1:-2], x.stride()[1:]) if length > 1]
    span = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride()))
    # A row of the fp32 sums has no more bytes than a 16-bit row of `MAX_DIM`.
    countable = max(span, math.prod(x.shape[:-1]) * MAX_DIM) // 8 < INT32_LIMIT
    return x.numel() > 0 and alignment_of(x, 2) == 8 and all(steps) and countable


def fuses(problem: Problem) -> bool:
    """Return whether the backward pass is one kernel, and not three sweeps."""
    return max(problem.dims) <= NARROW_DIM


def config_of(call: Call, problem: Problem, backward: bool) -> HopperConfig:
    """Return the config of the forward kernel, or of the fused backward one."""
    axes = call.spec.axes
    qk_dim, v_dim = problem.dims
    columns = ROWS if backward or max(problem.dims) > NARROW_DIM else TILE
    tiling = best_tiling(problem.axes, TILE, columns, backward, thin=problem.thin)
    order = list(reversed(range(len(axes))))
    if backward:  # Boxes within one stride sweep the same queries. Side by side, they share them through the L2.
        order.sort(key=lambda at: -max(axes[at].stride // tiling.rows[at], 1))
    circular = tuple(axis.circular for axis in axes)
    exact = tiling.exact and not any(circular) and not problem.splits_strides
    return HopperConfig(
        rank=len(axes),
        strides=tuple(axis.stride for axis in axes),
        causal=tuple(axis.causal for axis in axes),
        shifted=problem.shifted,
        dilated=problem.dilated,
        transposed=backward,
        group=problem.group,
        rows=Shape.of(tiling.rows),
        columns=replace(Shape.of(tiling.columns, "never" if exact else "edges"), circular=circular),
        block_n=columns,
        # The backward kernel's consumers each take 64 dims of the queries' gradients.
        qk=Dim.padded(qk_dim, least=NARROW_DIM if backward else MIN_DIM),
        v=Dim.padded(v_dim, least=MIN_DIM),
        sums_dim=ceil_div(qk_dim, SHUFFLED_DIMS) * SHUFFLED_DIMS,
        order=tuple(order),
        # On three axes, one mask for all costs about as much as a tile's softmax, and few axes cut each box.
        by_axis=len(axes) == 3 and tiling.uncut < MOSTLY_CUT,
    )


def backward_configs(call: Call, problem: Problem) -> tuple[HopperConfig, ...]:
    """Return the config of the fused kernel, or those of the sweeps for the queries, the keys and the values."""
    of_keys = config_of(call, problem, backward=True)
    if fuses(problem):
        return (of_keys,)
    of_queries = config_of(call, problem, backward=False)
    return (
        _sweep(of_queries, call.gpu, sums_qk=True),
        _sweep(of_keys, call.gpu, sums_qk=True),
        _sweep(of_keys, call.gpu, sums_qk=False),
    )


def _sweep(config: HopperConfig, gpu: Gpu, sums_qk: bool) -> SweepConfig:
    """Return a sweep with one sum. Its streamed tiles of the values' dim get the stages that fit."""
    qk_bytes = 2 * config.qk.tile
    v_bytes = 2 * config.v.tile
    held_bytes = TILE * (qk_bytes + sums_qk * v_bytes)
    room = gpu.shared_memory - SMALL_BUFFER_BYTES - held_bytes - config.stages * config.block_n * qk_bytes
    return SweepConfig(
        **vars(config),
        holds_keys=config.transposed,
        sums_qk=sums_qk,
        sums_v=not sums_qk,
        v_stages=min(room // (config.block_n * v_bytes), config.stages),
    )


def for_extra_keys(config: HopperConfig) -> HopperConfig:
    """Return the backward kernel's config for a line of keys that all queries see."""
    never = (False,) * config.rank
    return replace(
        config,
        strides=(1,) * config.rank,
        causal=never,
        shifted=False,
        dilated=False,
        rows=Shape.of((1,) * (config.rank - 1) + (TILE,)),
        columns=replace(config.columns, circular=never),
    )


def pays(problem: Problem, config: HopperConfig, gpu: Gpu, shape: Sequence[int], column_grid: Sequence[int]) -> bool:
    """Return whether the faster inner loop outweighs the work that larger boxes waste.

    `shape` is the rows' `[batch, *grid, heads]`. Sweeps: `forward-family` and `backward-family`.
    """
    batch, *row_grid, heads = shape
    ours = best_tiling(problem.axes, TILE, config.block_n, config.transposed, thin=problem.thin)
    portable = best_tiling(problem.axes, ROWS, ROWS, config.transposed, thin=problem.thin)
    sides = [side * axis.dilation for side, axis in zip(ours.rows, problem.axes)]
    groups = math.prod(axis.dilation for axis in problem.axes)
    items = batch * heads * groups * math.prod(map(ceil_div, row_grid, sides))
    waves = ceil_div(items, gpu.multiprocessors)
    occupied = math.prod(shape) >= MIN_OCCUPANCY * waves * gpu.multiprocessors * TILE
    limits = _limits(problem, config.transposed)
    window = math.prod(min(axis.window, length) for axis, length in zip(problem.axes, column_grid))
    if not occupied or window < limits.window or ours.visited > limits.waste * portable.visited:
        return False
    return config.transposed or (ours.uncut >= MIN_UNCUT and waves * window >= MIN_COLUMNS)


def _limits(problem: Problem, backward: bool) -> Limits:
    if max(problem.dims) == MIN_DIM:  # The softmax takes most of the time, so the larger boxes gain little.
        return Limits(window=4096 if backward else math.inf)
    if not backward:
        return Limits(window=512)
    # The portable kernels cut a wide dim into parts, and compute the scores again for each.
    return Limits(window=1024) if fuses(problem) else Limits(window=256, waste=2.0)
