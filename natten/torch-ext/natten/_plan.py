"""A pure function from a problem and a GPU to what a kernel is compiled for. The grid's size has no part in it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from ._problem import Axis, ceil_div
from ._tiling import best_tiling
from ._tuning import Gpu, Problem, Role, dim_tiles, precision, schedule

# Floats that the forward pass leaves for each query, and that the queries' backward kernel leaves for the keys'.
STATS = 2
SUMMARY = 4

# Tokens along the last axis of both boxes, whose diagonals one matrix product sums for the bias's gradient.
BIAS_RUN = 8

# A mask behind a branch costs twice as much as one that is always there.
MOSTLY_UNCUT = 0.5

Masks = Literal["always", "edges", "never"]


@dataclass(frozen=True)
class Shape:
    """Of a box of tokens."""

    sides: tuple[int, ...]
    pitches: tuple[int, ...]
    size: int
    masks: Masks  # which boxes of a sweep get one
    circular: tuple[bool, ...]  # the axes along which a box may run past an end
    padded: bool = False  # Some of its tokens may be padding.
    spanning: bool = False  # One box covers a sweep's last axis, so that axis's masks and offsets leave the loop.

    @staticmethod
    def of(sides: tuple[int, ...], masks: Masks = "always") -> Shape:
        pitches = tuple(math.prod(sides[axis + 1 :]) for axis in range(len(sides)))
        return Shape(sides, pitches, math.prod(sides), masks, (False,) * len(sides))


@dataclass(frozen=True)
class Table:
    """One head's position bias, as the kernels read it."""

    rank: int
    shape: Shape
    margin: int  # zeros on each side, as far as any pair of a box of rows and a box of columns reaches
    length: int
    copies: int = 1  # of the sums for its gradient

    @staticmethod
    def of(axes: tuple[Axis, ...], rows: tuple[int, ...], columns: tuple[int, ...]) -> Table:
        shape = Shape.of(tuple(2 * axis.window - 1 for axis in axes))
        margin = sum((row + column) * pitch for row, column, pitch in zip(rows, columns, shape.pitches))
        return Table(len(axes), shape, margin, shape.size + 2 * margin)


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
    stats: Dim
    summary: Dim
    parts: int  # blocks that share the head dim of a result
    rows: Shape
    columns: Shape
    extras: Shape  # of the additional keys, as columns
    biased: bool
    table: Table | None
    warps: int
    stages: int
    registers: int | None
    precision: str
    negative_scale: bool
    optimistic: bool  # a block first tries a way that is quicker, and right for all but extreme scores
    heads_first: bool  # neighbouring blocks take different heads, not different boxes
    tma: bool
    dependent_launch: bool
    split: bool  # several blocks share a sweep
    far: bool = False  # offsets within one head of one batch row need 64 bits


@lru_cache(maxsize=1024)
def plan(problem: Problem, role: Role, gpu: Gpu) -> Variant:
    tiles = schedule(problem, role, gpu)
    tiling = best_tiling(
        problem.axes, tiles.rows, tiles.columns, role.transposed, BIAS_RUN if problem.bias_gradient else 1
    )
    rows = (*(1 for _ in problem.axes[1:]), tiles.rows) if role is Role.EXTRA_KEYS else tiling.rows
    masks: Masks = "never" if tiling.exact else "edges" if tiling.uncut >= MOSTLY_UNCUT else "always"
    dense, hopper = problem.alignment > 1, gpu.capability == (9, 0)
    qk, v = (Dim(size, tile, ceil_div(size, tile), dense) for size, tile in zip(problem.dims, dim_tiles(problem, role)))
    circular, padded = tuple(axis.circular for axis in problem.axes), problem.padded and not role.transposed
    # With a bias, a first try could not start from the mask, and a second would add to the bias's gradient twice.
    optimistic = (problem.element_size == 2 and not problem.biased) or (problem.bf16 and role is Role.FORWARD)
    return Variant(
        rank=len(problem.axes),
        strides=tuple(axis.stride for axis in problem.axes),
        causal=tuple(axis.causal for axis in problem.axes),
        dilated=problem.dilated,
        packed=problem.packed,
        transposed=role.transposed,
        group=problem.group,
        qk=qk,
        v=v,
        stats=Dim(STATS, STATS, 1, True),
        summary=Dim(SUMMARY, SUMMARY, 1, True),
        parts={Role.FORWARD: v.parts, Role.QUERIES: qk.parts}.get(role, max(qk.parts, v.parts)),
        rows=Shape.of(rows),
        columns=replace(Shape.of(tiling.columns, masks), circular=circular, padded=padded),
        extras=Shape.of((min(tiles.columns, 64),)),
        biased=problem.biased,
        table=Table.of(problem.axes, rows, tiling.columns) if problem.biased else None,
        warps=tiles.warps,
        stages=tiles.stages,
        registers=tiles.registers,
        precision=precision(problem.element_size, problem.tf32),
        negative_scale=problem.negative_scale,
        optimistic=optimistic and dense and qk.parts == 1,
        heads_first=not problem.large,  # A small window streams memory in order; a large one keeps a head in the L2.
        tma=tiles.tma,
        dependent_launch=hopper and not problem.biased,  # The compiler may move the table's loads before the wait.
        split=role is Role.EXTRA_KEYS,
    )
