"""A product without its memory: what plans and launches depend on."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from .._common import runtime
from .._common.gpu import Gpu
from .._common.integers import ceil_div
from .._layouts import GROUP
from .._operands import Grouping, Operands, result_shape
from .layouts import Strides, code_strides_of, strides_of


class Problem(NamedTuple):
    grouping: Grouping
    experts: int
    rows: int  # With counts, this is the capacity of one expert.
    columns: int
    groups: int
    out_dtype: torch.dtype

    @property
    def is_dense(self) -> bool:
        return self.grouping is Grouping.DENSE

    @property
    def outer(self) -> int:
        """The size of the first dim, when the codes and the result are `[outer, rows, columns]`."""
        return self.experts if self.grouping is Grouping.COUNTS else 1

    def row_tiles(self, block_m: int) -> int:
        """Return the most tiles of rows that any routing needs."""
        if self.grouping is Grouping.OFFSETS:
            return (self.rows + min(self.experts, self.rows) * (block_m - 1)) // block_m
        return self.outer * ceil_div(self.rows, block_m)


class Call(NamedTuple):
    problem: Problem
    gpu: Gpu
    device: torch.device
    codes: Strides
    scales: Strides
    weight_codes: Strides
    weight_scales: Strides
    scales_dtype: torch.dtype
    weight_scales_dtype: torch.dtype
    vector_dtype: torch.dtype | None
    vector_stride: int
    out: runtime.TensorLayout


def problem_of(operands: Operands, grouping: Grouping, out_dtype: torch.dtype) -> Problem:
    *experts, columns, k = operands.weight_codes.shape
    leading = operands.codes.shape[:-1]
    return Problem(
        grouping=grouping,
        experts=math.prod(experts),
        rows=leading[1] if grouping is Grouping.COUNTS else math.prod(leading),
        columns=columns,
        groups=k // GROUP,
        out_dtype=out_dtype,
    )


def walkable_strides(operands: Operands, problem: Problem) -> dict[str, Strides | None]:
    """Return each matrix's strides by its name. It has None if the kernels cannot walk it."""
    return {
        "codes": code_strides_of(operands.codes, problem.outer),
        "scales": strides_of(operands.scales, problem.outer),
        "weight_codes": code_strides_of(operands.weight_codes, problem.experts),
        "weight_scales": strides_of(operands.weight_scales, problem.experts),
    }


def call_of(operands: Operands, problem: Problem) -> Call:
    """The kernels must be able to walk all operands."""
    device = operands.codes.device
    vector = operands.vector
    return Call(
        problem=problem,
        gpu=runtime.describe(device),
        device=device,
        **{name: strides for name, strides in walkable_strides(operands, problem).items() if strides},
        scales_dtype=operands.scales.dtype,
        weight_scales_dtype=operands.weight_scales.dtype,
        vector_dtype=None if vector is None else vector.dtype,
        vector_stride=0 if vector is None else vector.stride(0),
        out=runtime.contiguous(result_shape(operands.codes, operands.weight_codes), problem.out_dtype),
    )
