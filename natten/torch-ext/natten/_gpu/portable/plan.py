"""A pure function from a problem and a GPU to what a kernel is compiled for. The grid's size has no part in it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from ..._call.arguments import STATS
from ..._common.dims import Dim
from ..._common.gpu import Gpu
from ..._device.bias import RUN
from ..problem import Problem, Role
from ..shapes import HeadDim, Masks, Shape, Table
from ..tiling import Tiling, best_tiling
from .tuning import dim_pieces, precision, schedule

# The queries' backward kernel leaves this many floats for each query, for the keys' kernel.
SUMMARY = 4

# A mask behind a branch costs twice as much as one that is always there, so this share of boxes must skip it.
MOSTLY_UNCUT = 0.5


@dataclass(frozen=True)
class AttentionConfig:
    """Everything that the device code is compiled for."""

    rank: int
    strides: tuple[int, ...]
    causal: tuple[bool, ...]
    dilated: bool
    packed: bool  # Sequences of different lengths lie end to end.
    sized: bool  # Each sample is a corner of the grid.
    partial: bool  # Only a part of the grid takes part: such a corner, or a stretch that the queries cover.
    transposed: bool  # The rows are keys.
    extra_rows: bool  # The rows are the additional keys.
    group: int  # This many query heads read each KV head.
    qk: HeadDim
    v: HeadDim
    stats: Dim
    summary: Dim
    parts: int  # This many blocks share the head dim of a result.
    rows: Shape
    columns: Shape
    extras: Shape  # This is a box of the additional keys, as columns.
    biased: bool
    table: Table | None
    warps: int
    stages: int
    registers: int | None
    precision: str
    negative_scale: bool
    optimistic: bool  # A block first tries a way that is quicker, and right for all but extreme scores.
    heads_first: bool  # Neighbouring blocks take different heads, not different boxes.
    tma: bool
    dependent_launch: bool
    split: bool  # Several blocks share a sweep.
    far: bool = False  # Offsets within one head of one batch row need 64 bits.


@lru_cache(maxsize=1024)
def plan(problem: Problem, role: Role, gpu: Gpu) -> AttentionConfig:
    tiles = schedule(problem, role, gpu)
    min_last_side = RUN.value if problem.bias_gradient else 1
    tiling = best_tiling(problem.axes, tiles.rows, tiles.columns, role.transposed, min_last_side, problem.thin)
    one_line = (1,) * (len(problem.axes) - 1) + (tiles.rows,)
    rows = one_line if role is Role.EXTRA_KEYS else tiling.rows
    columns = replace(
        Shape.of(tiling.columns, _masks(problem, tiling)),
        circular=tuple(axis.circular for axis in problem.axes),
        padded=problem.padded and not role.transposed,
    )
    dense = problem.alignment > 1
    qk, v = (HeadDim.of(size, tiles, dense) for size, tiles in zip(problem.dims, dim_pieces(problem, role)))
    return AttentionConfig(
        rank=len(problem.axes),
        strides=tuple(axis.stride for axis in problem.axes),
        causal=tuple(axis.causal for axis in problem.axes),
        dilated=problem.dilated,
        packed=problem.packed,
        sized=problem.sized,
        partial=problem.sized or problem.shifted,
        transposed=role.transposed,
        extra_rows=role is Role.EXTRA_KEYS,
        group=problem.group,
        qk=qk,
        v=v,
        stats=Dim(STATS, STATS, 1, True),
        summary=Dim(SUMMARY, SUMMARY, 1, True),
        parts=_parts(role, qk, v),
        rows=Shape.of(rows),
        columns=columns,
        extras=replace(Shape.of((min(tiles.columns, 64),)), padded=problem.extra_padded and not role.transposed),
        biased=problem.biased,
        table=Table.of(problem.axes, rows, tiling.columns) if problem.biased else None,
        warps=tiles.warps,
        stages=tiles.stages,
        registers=tiles.registers,
        precision=precision(problem.element_size, problem.tf32),
        negative_scale=problem.negative_scale,
        optimistic=_can_try_first(problem, role) and dense and qk.parts == 1,
        # A small window streams memory in order; a large one keeps a head in the L2.
        heads_first=not problem.has_large_window,
        tma=tiles.tma,
        # With a bias, the compiler may move the table's loads before the wait.
        dependent_launch=gpu.uses_dependent_launch and not problem.biased,
        split=role is Role.EXTRA_KEYS,
    )


def _masks(problem: Problem, tiling: Tiling) -> Masks:
    # A sample may be shorter than the window, and boxes of queries start at the first one.
    if tiling.exact and not (problem.sized or problem.splits_strides):
        return "never"
    return "edges" if tiling.uncut >= MOSTLY_UNCUT else "always"


def _parts(role: Role, qk: Dim, v: Dim) -> int:
    """Return into how many parts the head dim of the role's widest result is cut."""
    if role in (Role.FORWARD, Role.TANGENT):
        return v.parts
    if role is Role.QUERIES:
        return qk.parts
    return max(qk.parts, v.parts)


def _can_try_first(problem: Problem, role: Role) -> bool:
    """Return whether the dtype and the bias allow an optimistic first try."""
    if problem.bf16 and role is Role.FORWARD:
        return True
    # With a bias, a first try could not start from the mask, and a second would add to the bias's gradient twice.
    return problem.element_size == 2 and not problem.biased and role is not Role.TANGENT
