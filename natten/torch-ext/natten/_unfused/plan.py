"""What the unfused kernels are compiled for."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .._call.arguments import Axis
from .._common.gpu import Gpu
from .._common.integers import ceil_div, next_power_of_two
from .._gpu.portable.tuning import precision
from .._gpu.shapes import HeadDim, Shape
from .products import GATHER, SCATTER, SCORES, TABLE, Product

# For the bias's gradient, a block adds this many weights to its sums at a time.
TABLE_TILE = 2048
# Narrow heads get these limits, so that more blocks share a multiprocessor and wait for memory at once.
REGISTERS = {SCORES: 96, GATHER: 80, SCATTER: 96}
REGISTERS_WITH_BIAS = 128


@dataclass(frozen=True)
class ProductConfig:
    """All that an unfused kernel is compiled for. Fields that `AttentionConfig` has too mean the same as there."""

    rank: int
    windows: tuple[int, ...]
    slot_pitches: tuple[int, ...]  # Slots from one key of a window to the next, along each axis.
    table: Shape  # The shape of one head's bias.
    strides: tuple[int, ...]
    causal: tuple[bool, ...]
    any_causal: bool
    dilated: bool
    transposed: bool
    dim: HeadDim
    parts: int
    rows: Shape
    columns: Shape
    lines: int  # A tile for the bias's gradient has `lines` lines of the grid, and `run` tokens of each.
    run: int
    warps: int
    registers: int | None
    peeled: bool  # The first piece has code of its own, since only blocks at a border have more.
    precision: str
    heads_first: bool
    dependent_launch: bool
    far: bool
    stages: int = 1
    packed: bool = False
    sized: bool = False
    partial: bool = False
    split: bool = False


def plan(
    product: Product,
    dim: int,
    element_size: int,
    biased: bool,
    dense: bool,
    heads_first: bool,
    far: bool,
    tf32: bool,
    gpu: Gpu,
) -> ProductConfig:
    """Return the config for a product whose tokens have `dim` dims."""
    axes = product.axes
    windows = Shape.of(tuple(axis.window for axis in product.axes))
    columns = _sides(axes)
    # In fp32, 64 rows would meet the fault of ptxas that `schedule` describes.
    rows = (columns[0] // 2, *columns[1:]) if element_size == 4 and math.prod(columns) == 64 else columns
    tile = min(max(next_power_of_two(dim), 16), 256 // element_size)
    run = TABLE_TILE if len(axes) == 1 else 64
    box_covers_window = all(side >= axis.window for side, axis in zip(columns, axes))
    simple = dense and len(axes) < 3 and not far and box_covers_window
    limit_registers = gpu.is_hopper and element_size == 2 and tile <= 32 and simple
    return ProductConfig(
        rank=len(axes),
        windows=windows.sides,
        slot_pitches=windows.pitches,
        table=Shape.of(tuple(2 * axis.window - 1 for axis in axes)),
        strides=(1,) * len(axes),
        causal=tuple(axis.causal for axis in axes),
        any_causal=any(axis.causal for axis in axes),
        dilated=any(axis.dilation > 1 for axis in axes),
        transposed=product.kind == SCATTER,
        dim=HeadDim.of(dim, (tile,), dense),
        parts=1 if product.kind == SCORES else ceil_div(dim, tile),
        rows=Shape.of(rows),
        columns=Shape.of(columns),
        lines=TABLE_TILE // run,
        run=run,
        warps=4 if math.prod(columns) == 64 or product.kind == TABLE else 1,
        registers=(REGISTERS_WITH_BIAS if biased else REGISTERS.get(product.kind)) if limit_registers else None,
        peeled=limit_registers and product.kind == SCATTER,
        precision=precision(element_size, tf32),
        heads_first=heads_first,
        dependent_launch=gpu.uses_dependent_launch,
        far=far,
    )


def _sides(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    """Return the sides of a box of 16 or 64 tokens, which grows along the axis whose window it covers least."""
    sides = [1] * len(axes)
    for size in (16, 64):
        while math.prod(sides) < size:
            least_covered = max(reversed(range(len(axes))), key=lambda at: axes[at].window / sides[at])
            sides[least_covered] *= 2
        if all(side >= axis.window for side, axis in zip(sides, axes)):
            break
    return tuple(sides)
