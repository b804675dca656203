"""When the warp-specialised kernels are the faster ones, and what they are compiled for."""

from __future__ import annotations

from dataclasses import dataclass

from ._plan import Shape
from ._tiling import best_tiling
from ._tuning import Gpu, Problem

ROWS = 64  # of a consumer


@dataclass(frozen=True)
class Variant:
    rank: int
    strides: tuple[int, ...]
    causal: tuple[bool, ...]
    transposed: bool  # the backward pass, whose rows are keys
    group: int
    rows: Shape
    columns: Shape
    block_n: int  # tokens in a box of columns
    block_d: int
    order: tuple[int, ...]  # of the axes among the work items, fastest first
    consumers: int = 2
    stages: int = 2
    pass_rows: int = 32  # for a block of the kernels before and after the backward one
    safe: bool = True
    overlap: bool = False
    consumer_registers: int = 232
    dependent_launch: bool = True


def pays(problem: Problem, backward: bool, gpu: Gpu) -> bool:
    return problem.large


def plan(problem: Problem, backward: bool, gpu: Gpu) -> Variant | None:
    width = problem.dims[0]
    plain = problem.mappable and problem.element_size == 2 and not (problem.dilated or problem.packed)
    if gpu.capability != (9, 0) or not plain or not pays(problem, backward, gpu):
        return None
    if problem.dims[1] != width or width not in ((128,) if backward else (64, 128, 256)):
        return None
    columns = ROWS if backward or width == 256 else 128
    tiling = best_tiling(problem.axes, 2 * ROWS, columns, backward)
    return Variant(
        rank=len(problem.axes),
        strides=tuple(axis.stride for axis in problem.axes),
        causal=tuple(axis.causal for axis in problem.axes),
        transposed=backward,
        group=problem.group,
        rows=Shape.of(tiling.rows),
        columns=Shape.of(tiling.columns, "never" if tiling.exact else "edges"),
        block_n=columns,
        block_d=width,
        order=tuple(reversed(range(len(problem.axes)))),
    )
