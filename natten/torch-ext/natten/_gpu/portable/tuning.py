"""Tile sizes. The rules come from sweeps on H100s; other GPUs get those that fit in 99 KB of shared memory.

Each rule names the sweep that times it against its alternatives: `python natten/benchmarks/sweep.py NAME`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._common.gpu import Gpu
from ..._common.integers import next_power_of_two
from ..._device.bias import FEW_ENTRIES
from ..problem import Problem, Role
from ..tiling import best_tiling, spans_axis

# With these limits on a thread's registers, so many blocks of four warps fit a multiprocessor. More blocks hide more
# of each other's softmax, but a limit that is too low spills.
SIX_BLOCKS = 80
FIVE_BLOCKS = 96
FOUR_BLOCKS = 128
THREE_BLOCKS = 168

# Boxes of 64 columns take fewer steps than boxes of 32, but visit more columns outside the window. They are wasteful
# if the narrow ones visit at most this share of their columns, or if they visit no more than `TINY_SWEEP` in all.
MAX_NARROW_SHARE = 0.8
TINY_SWEEP = 128
# In a sweep of up to this many columns, the fewer registers of narrow boxes often outweigh their extra steps.
SHORT_SWEEP = 400


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    tma: bool = False
    registers: int | None = None  # This limits each thread, so that more blocks share a multiprocessor.


class Traits(NamedTuple):
    """What the rules of all roles go by."""

    width: int  # This is the wider of the two head dims' tiles.
    tma: bool  # Tensor maps can read the boxes of columns.
    wasteful: bool  # See `MAX_NARROW_SHARE`.
    short: bool  # Wide boxes are wasteful, or the sweep is within `SHORT_SWEEP`.
    spares_registers_at_32: bool  # The width is at most 32, and a limit on registers spills little.
    spares_registers_at_64: bool  # The width is 64, and a limit on registers spills little.
    spares_registers_at_80: bool  # The wider head dim is in pieces of 64 and 16, and the same holds.


def precision(element_size: int, tf32: bool) -> str:
    """Return the precision of the matrix products.

    Three bf16 parts hold all 24 bits of an fp32, so "bf16x6" is as accurate as "ieee" and runs on tensor cores.
    """
    if element_size == 2:
        return "ieee"
    return "tf32" if tf32 else "bf16x6"


def dim_tiles(problem: Problem, role: Role) -> list[int]:
    """Return the tiles' widths along the head dims of keys and of values. A wider dim is cut into parts."""
    takes_256 = role is Role.FORWARD and problem.element_size == 2 and max(problem.dims) <= 256
    widest = 256 if takes_256 else 128
    return [min(max(next_power_of_two(size), 16), widest) for size in problem.dims]


def dim_pieces(problem: Problem, role: Role) -> list[tuple[int, ...]]:
    """Return for both head dims their tile, or the two pieces that replace it, such as 64 and 16 for 72 dims."""
    tiles = dim_tiles(problem, role)
    one_part = max(problem.dims) <= max(tiles)
    allowed = problem.element_size == 2 and problem.alignment > 1 and one_part
    pieces: list[tuple[int, ...]] = []
    for size, tile in zip(problem.dims, tiles):
        half = tile // 2
        rest = max(next_power_of_two(max(size - half, 1)), 16)
        pieces.append((half, rest) if allowed and rest < half else (tile,))
    return pieces


def can_map(problem: Problem, role: Role, gpu: Gpu) -> bool:
    """Return whether tensor maps can read the boxes of columns."""
    # A tensor map has five dims at most, so heads share one with their dims, and padding would be the next head.
    unpadded = tuple(dim_tiles(problem, role)) == problem.dims
    return gpu.uses_tma and problem.mappable and unpadded and not (problem.dilated or problem.packed)


def schedule(problem: Problem, role: Role, gpu: Gpu) -> Tiles:
    """Return the tiles of one kernel. Sweeps: `forward-tiles`, `query-tiles` and `key-tiles`.

    Blocks are small, so that several share a multiprocessor and one's softmax hides behind another's products.
    """
    width = max(dim_tiles(problem, role))
    if role is Role.TANGENT:  # A step holds two tiles of scores, and four of columns. No sweep has timed these.
        rows, columns = (32, 16) if problem.element_size == 4 else (64, 32)
        return Tiles(rows=rows, columns=columns, warps=4, stages=2)
    if problem.element_size == 4:
        # From 64 rows on, the three parts would be register operands of Hopper's asynchronous products, whose registers
        # ptxas before 13.3 may reuse too early.
        if width == 128 or problem.bias_gradient:
            return Tiles(rows=32, columns=32, warps=4, stages=2)
        return Tiles(rows=32, columns=16, warps=2, stages=2)
    if problem.alignment == 1:  # Loads go through registers.
        return Tiles(rows=64, columns=32, warps=4, stages=2)
    if max(problem.dims) > width:  # The head dim is cut into parts.
        return _wide(stages=2)
    traits = _traits(problem, role, gpu, width)
    if role is Role.FORWARD:
        return _forward_tiles(problem, traits)
    if role is Role.QUERIES:
        return _query_tiles(problem, traits)
    return _key_tiles(problem, traits)


def _narrow(registers: int | None = None) -> Tiles:
    return Tiles(rows=64, columns=32, warps=4, stages=3, registers=registers)


def _wide(stages: int, tma: bool = False, registers: int | None = None) -> Tiles:
    return Tiles(rows=64, columns=64, warps=4, stages=stages, tma=tma, registers=registers)


def _traits(problem: Problem, role: Role, gpu: Gpu, width: int) -> Traits:
    wide = best_tiling(problem.axes, 64, 64, role.transposed)
    narrow = best_tiling(problem.axes, 64, 32, role.transposed)
    wasteful = narrow.visited <= MAX_NARROW_SHARE * wide.visited or wide.visited <= TINY_SWEEP
    short = wasteful or wide.visited <= SHORT_SWEEP
    # Only simple addressing can spare registers. A third axis takes more, and so does each option.
    simple = gpu.is_hopper and problem.alignment == 8
    few_axes = len(problem.axes) < 3
    return Traits(
        width=width,
        tma=can_map(problem, role, gpu),
        wasteful=wasteful,
        short=short,
        spares_registers_at_32=simple and width <= 32 and few_axes,
        spares_registers_at_64=simple and width == 64 and not problem.has_score_options and (short or few_axes),
        spares_registers_at_80=simple and 64 < max(problem.dims) <= 80 and problem.is_plain and few_axes,
    )


def _forward_tiles(problem: Problem, traits: Traits) -> Tiles:
    """Return the forward kernel's tiles. Sweeps: `forward-tiles` and `forward-registers`."""
    if traits.tma and problem.has_large_window:  # A shorter call does not pay for encoding tensor maps on the host.
        return _mapped_forward_tiles(problem, traits.width)
    if traits.width == 256:
        return Tiles(rows=64, columns=32, warps=4, stages=2)
    narrow_pays = traits.wasteful or (traits.short and (traits.width != 64 or _narrow_spans_last_axis(problem)))
    if not narrow_pays and traits.spares_registers_at_80:
        return _wide(stages=2, registers=FOUR_BLOCKS)
    if not narrow_pays:
        return _wide(stages=3, registers=FOUR_BLOCKS if traits.spares_registers_at_64 else None)
    if traits.spares_registers_at_64:
        return _narrow(FIVE_BLOCKS)
    if traits.spares_registers_at_32 and problem.has_score_options and not problem.biased:
        return _narrow(SIX_BLOCKS)
    return _narrow()


def _mapped_forward_tiles(problem: Problem, width: int) -> Tiles:
    tall = Tiles(rows=128, columns=64, warps=8, stages=2, tma=True)
    if width == 256:
        return tall
    if width == 128 and not problem.has_score_options and best_tiling(problem.axes, 128, 64, False).exact:
        # Taller boxes waste nothing here, and halve the reads. Two blocks of eight warps count as four of four.
        return tall._replace(registers=FOUR_BLOCKS)
    if width == 64 and len(problem.axes) == 3 and problem.is_plain:
        return _wide(stages=2, tma=True, registers=FOUR_BLOCKS)
    return _wide(stages=3 if width == 128 else 2, tma=True)


def _narrow_spans_last_axis(problem: Problem) -> bool:
    """Return whether a narrow box of keys covers the window's last axis, which takes that axis out of the loop."""
    if len(problem.axes) == 1:
        return False
    narrow = best_tiling(problem.axes, 64, 32, False)
    return spans_axis(problem.axes[-1], length=0, rows=narrow.rows[-1], columns=narrow.columns[-1], transposed=False)


def _query_tiles(problem: Problem, traits: Traits) -> Tiles:
    """Return the tiles for the queries' gradients. Sweeps: `query-tiles` and `query-registers`."""
    min_wide_width = 64 if traits.tma else 128  # From this width on, wide boxes win in a short sweep too.
    narrow_pays = traits.wasteful or (traits.short and traits.width < min_wide_width)
    if not narrow_pays:
        registers = THREE_BLOCKS if problem.extra_padded else FOUR_BLOCKS  # That mask would spill at the lower limit.
        return _wide(stages=2, tma=traits.tma, registers=registers if traits.spares_registers_at_64 else None)
    if not traits.spares_registers_at_32:
        return _narrow()
    if not problem.biased:
        return _narrow(FIVE_BLOCKS if problem.padded else SIX_BLOCKS)
    # The gradient of a smaller table takes a second product, and with it more registers.
    one_product = math.prod(2 * axis.window - 1 for axis in problem.axes) >= FEW_ENTRIES.value
    return _narrow(FIVE_BLOCKS if problem.bias_gradient and one_product else None)


def _key_tiles(problem: Problem, traits: Traits) -> Tiles:
    """Return the tiles for the keys' and values' gradients. Sweeps: `key-tiles` and `key-registers`."""
    if traits.width == 128:
        return _wide(stages=2, tma=True) if traits.tma and not traits.wasteful else _narrow()
    if not traits.short:
        return _wide(stages=3, tma=traits.tma and problem.has_large_window)
    if traits.spares_registers_at_32 and not problem.biased:
        return _narrow(FIVE_BLOCKS)
    return _narrow(THREE_BLOCKS if traits.spares_registers_at_64 else None)
