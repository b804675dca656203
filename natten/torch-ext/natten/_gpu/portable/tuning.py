"""Tile sizes. The rules come from sweeps on H100s; other GPUs get those that fit in 99 KB of shared memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._common.gpu import Gpu
from ..._common.integers import next_power_of_two
from ..._device.bias import FEW_ENTRIES
from ..problem import Problem, Role
from ..tiling import best_tiling, spans_axis


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    tma: bool = False
    registers: int | None = None  # a limit for each thread, so that more blocks share a multiprocessor


def precision(element_size: int, tf32: bool) -> str:
    """Three bf16 parts hold all 24 bits of an fp32, so "bf16x6" is as accurate as "ieee" and runs on tensor cores."""
    if element_size == 2:
        return "ieee"
    return "tf32" if tf32 else "bf16x6"


def dim_tiles(problem: Problem, role: Role) -> list[int]:
    widest = 256 if role is Role.FORWARD and problem.element_size == 2 and max(problem.dims) <= 256 else 128
    return [min(max(next_power_of_two(size), 16), widest) for size in problem.dims]


def schedule(problem: Problem, role: Role, gpu: Gpu) -> Tiles:
    """Blocks are small, so that several share a multiprocessor and one's softmax hides behind another's products."""
    tiles = dim_tiles(problem, role)
    width = max(tiles)
    if problem.element_size == 4:
        # From 64 rows on, the three parts would be register operands of Hopper's asynchronous products, whose registers
        # ptxas before 13.3 may reuse too early.
        return Tiles(32, 32, 4, 2) if width == 128 or problem.bias_gradient else Tiles(32, 16, 2, 2)
    if problem.alignment == 1:  # Loads go through registers.
        return Tiles(64, 32, 4, 2)
    if max(problem.dims) > width:
        return Tiles(64, 64, 4, 2)

    hopper = gpu.is_hopper
    # A tensor map has five dims at most, so heads share one with their dims, and padding would be the next head.
    tma = gpu.uses_tma and problem.mappable and tuple(tiles) == problem.dims and not (problem.dilated or problem.packed)
    usual, narrow = (best_tiling(problem.axes, 64, columns, role.transposed) for columns in (64, 32))
    wasteful = narrow.visited <= 0.8 * usual.visited or usual.visited <= 128
    short = wasteful or usual.visited <= 400
    # Four blocks fit a multiprocessor with 128 registers, which only simple addressing can spare.
    simple = hopper and problem.alignment == 8
    narrowest = simple and width <= 32 and len(problem.axes) < 3
    lean = 128 if simple and width == 64 and not problem.options and (short or len(problem.axes) < 3) else None

    if role is Role.FORWARD:
        tma = tma and problem.large
        if width == 256:
            return Tiles(128, 64, 8, 2, tma) if tma else Tiles(64, 32, 4, 2)
        if tma and width == 128 and not problem.options and best_tiling(problem.axes, 128, 64, False).exact:
            return Tiles(128, 64, 8, 2, tma, 128)  # Taller boxes waste nothing here, and halve the reads.
        if tma:
            return Tiles(64, 64, 4, 3 if width == 128 else 2, tma)
        spanning = len(problem.axes) > 1 and spans_axis(problem.axes[-1], 0, narrow.rows[-1], narrow.columns[-1], False)
        small = wasteful or (short and (width != 64 or spanning))
        six_blocks = 80 if narrowest and problem.options and not problem.biased else None
        return Tiles(64, 32, 4, 3, False, 96 if lean else six_blocks) if small else Tiles(64, 64, 4, 3, False, lean)
    if role is Role.QUERIES:
        if wasteful or (short and width < (64 if tma else 128)):
            one_product = math.prod(2 * axis.window - 1 for axis in problem.axes) >= FEW_ENTRIES.value
            if narrowest and not problem.biased:  # Six blocks fit a multiprocessor with 80 registers.
                return Tiles(64, 32, 4, 3, False, 96 if problem.padded else 80)
            return Tiles(64, 32, 4, 3, False, 96 if narrowest and problem.bias_gradient and one_product else None)
        return Tiles(64, 64, 4, 2, tma, lean)
    if width == 128:
        return Tiles(64, 64, 4, 2, tma) if tma and not wasteful else Tiles(64, 32, 4, 3)
    if short:  # Five blocks fit a multiprocessor with 96 registers, and three with 168.
        return Tiles(64, 32, 4, 3, False, 96 if narrowest and not problem.biased else 168 if lean else None)
    return Tiles(64, 64, 4, 3, tma and problem.large)
