"""A pure function from a problem and a GPU to what a kernel is compiled for. The grid's size has no part in it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from ._problem import ceil_div
from ._tiling import best_sides
from ._tuning import Gpu, Problem, Role, dim_tile, precision, schedule

# Floats in what the queries' backward kernel leaves for the keys'. Two are used; a tensor map needs 16 bytes.
SUMMARY = 4


@dataclass(frozen=True)
class Shape:
    """Of a box of tokens."""

    sides: tuple[int, ...]
    pitches: tuple[int, ...]
    size: int

    @staticmethod
    def of(sides: tuple[int, ...]) -> Shape:
        return Shape(sides, tuple(math.prod(sides[axis + 1 :]) for axis in range(len(sides))), math.prod(sides))


@dataclass(frozen=True)
class Dim:
    """A head dim, cut into parts of one tile each."""

    size: int
    tile: int
    parts: int
    dense: bool  # a token's dims are adjacent in memory


@dataclass(frozen=True)
class Variant:
    """Everything that the device code is compiled for."""

    rank: int
    strides: tuple[int, ...]
    causal: tuple[bool, ...]
    dilated: bool
    packed: bool  # sequences of different lengths, end to end
    transposed: bool  # rows are keys
    group: int  # query heads per KV head
    qk: Dim
    v: Dim
    summary: Dim
    parts: int  # blocks that share the head dim of a result
    rows: Shape
    columns: Shape
    extras: Shape  # of the additional keys, as columns
    warps: int
    stages: int
    registers: int | None
    precision: str
    negative_scale: bool
    heads_first: bool  # neighbouring blocks take different heads, not different boxes
    skip_masks: bool  # a branch spares the mask where every row meets every column
    tma: bool
    dependent_launch: bool
    split: bool  # several blocks share a sweep
    far: bool = False  # offsets within one head of one batch row need 64 bits
    exact: bool = True
    early: int = 1
    init: bool = False


@lru_cache(maxsize=1024)
def plan(problem: Problem, role: Role, gpu: Gpu) -> Variant:
    tiles = schedule(problem, role, gpu)
    transposed = role in (Role.KEYS, Role.EXTRA_KEYS)
    rows, columns = best_sides(problem.axes, tiles.rows, tiles.columns, transposed)
    if role is Role.EXTRA_KEYS:
        rows = (*(1 for _ in rows[1:]), tiles.rows)
    qk, v = (Dim(size, tile, ceil_div(size, tile), problem.alignment > 1) for size in problem.dims for tile in [dim_tile(size, problem, role)])
    hopper = gpu.capability == (9, 0)
    dilated = any(axis.dilation > 1 for axis in problem.axes)
    return Variant(
        rank=len(problem.axes),
        strides=tuple(axis.stride for axis in problem.axes),
        causal=tuple(axis.causal for axis in problem.axes),
        dilated=dilated,
        packed=problem.packed,
        transposed=transposed,
        group=problem.group,
        qk=qk,
        v=v,
        summary=Dim(SUMMARY, SUMMARY, 1, True),
        parts={Role.FORWARD: v.parts, Role.QUERIES: qk.parts}.get(role, max(qk.parts, v.parts)),
        rows=Shape.of(rows),
        columns=Shape.of(columns),
        extras=Shape.of((min(tiles.columns, 64),)),
        warps=tiles.warps,
        stages=tiles.stages,
        registers=tiles.registers,
        precision=precision(problem),
        negative_scale=problem.negative_scale,
        heads_first=not tiles.large,
        skip_masks=tiles.large,
        # A tensor map has five dims at most, so heads share one with their dims, and padding would be the next head.
        tma=hopper
        and tiles.large
        and problem.mappable
        and not (dilated or problem.packed or qk.size % qk.tile or v.size % v.tile),
        dependent_launch=hopper,
        init=not tiles.large,
        split=role is Role.EXTRA_KEYS,
    )
