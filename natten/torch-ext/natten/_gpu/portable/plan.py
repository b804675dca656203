"""A pure function from a problem and a GPU to what a kernel is compiled for. The grid's size has no part in it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from ..._call.arguments import STATS
from ..._common.dims import Dim
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div
from ..._device.bias import RUN
from ..problem import Problem, Role
from ..shapes import Masks, Shape, Table
from ..tiling import best_tiling
from .tuning import dim_tiles, precision, schedule

# The floats that the queries' backward kernel leaves for each query, for the keys' kernel.
SUMMARY = 4

# A mask behind a branch costs twice as much as one that is always there.
MOSTLY_UNCUT = 0.5


@dataclass(frozen=True)
class AttentionConfig:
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
def plan(problem: Problem, role: Role, gpu: Gpu) -> AttentionConfig:
    tiles = schedule(problem, role, gpu)
    tiling = best_tiling(
        problem.axes, tiles.rows, tiles.columns, role.transposed, RUN.value if problem.bias_gradient else 1
    )
    rows = (*(1 for _ in problem.axes[1:]), tiles.rows) if role is Role.EXTRA_KEYS else tiling.rows
    masks: Masks = "never" if tiling.exact else "edges" if tiling.uncut >= MOSTLY_UNCUT else "always"
    dense = problem.alignment > 1
    qk, v = (Dim(size, tile, ceil_div(size, tile), dense) for size, tile in zip(problem.dims, dim_tiles(problem, role)))
    circular, padded = tuple(axis.circular for axis in problem.axes), problem.padded and not role.transposed
    # With a bias, a first try could not start from the mask, and a second would add to the bias's gradient twice.
    optimistic = (problem.element_size == 2 and not problem.biased) or (problem.bf16 and role is Role.FORWARD)
    return AttentionConfig(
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
        # With a bias, the compiler may move the table's loads before the wait.
        dependent_launch=gpu.uses_dependent_launch and not problem.biased,
        split=role is Role.EXTRA_KEYS,
    )
