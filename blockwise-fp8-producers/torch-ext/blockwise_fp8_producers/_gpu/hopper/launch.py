"""Launching the Hopper kernel. The records here are those of csrc/product.h, which reads their fields by name."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._common import runtime
from ..._common.families import Run
from ..._direct import library
from ..._operands import Grouping
from ..layouts import Strides
from ..problem import Call
from .plan import Tiling, grid_of

# These two have the order of the enums.
TYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e8m0fnu,
    torch.int32,
    torch.int64,
)
GROUPINGS = Grouping.DENSE, Grouping.COUNTS, Grouping.OFFSETS


class Operand(NamedTuple):
    expert_stride: int
    row_stride: int
    column_stride: int
    type: int


class Product(NamedTuple):
    codes: Operand
    scales: Operand
    weight_codes: Operand
    weight_scales: Operand
    vector: Operand
    out: Operand
    grouping: int
    experts: int
    rows: int
    columns: int
    groups: int
    tiling: Tiling


def has_kernel(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return library.has_hopper_kernel()


def prepare(call: Call, tiling: Tiling) -> Run | None:
    """Return None if the GPU cannot hold a cluster, as when a process gets only a few of its multiprocessors."""
    with torch.cuda.device(call.device):
        product, resident = library.load_product(_product_of(call, tiling))
    if resident == 0:
        return None
    blocks = grid_of(call.problem, tiling, resident)
    layout = call.out
    multiply = library.multiply

    def run(
        codes: Tensor,
        scales: Tensor,
        weight_codes: Tensor,
        weight_scales: Tensor,
        vector: Tensor | None,
        stream: int,
    ) -> Tensor:
        out = runtime.allocate(*layout)
        multiply(
            product,
            blocks,
            codes.data_ptr(),
            scales.data_ptr(),
            weight_codes.data_ptr(),
            weight_scales.data_ptr(),
            0 if vector is None else vector.data_ptr(),
            out.data_ptr(),
            stream,
        )
        return out

    return run


def _operand_of(strides: Strides, dtype: torch.dtype) -> Operand:
    expert, row, column = (stride * dtype.itemsize for stride in strides)
    return Operand(expert_stride=expert, row_stride=row, column_stride=column, type=TYPES.index(dtype))


def _product_of(call: Call, tiling: Tiling) -> Product:
    problem = call.problem
    vector_strides = Strides(expert=0, row=0, column=call.vector_stride)
    out_strides = Strides(expert=problem.rows * problem.columns, row=problem.columns, column=1)
    return Product(
        codes=_operand_of(call.codes, torch.float8_e4m3fn),
        scales=_operand_of(call.scales, call.scales_dtype),
        weight_codes=_operand_of(call.weight_codes, torch.float8_e4m3fn),
        weight_scales=_operand_of(call.weight_scales, call.weight_scales_dtype),
        vector=_operand_of(vector_strides, call.vector_dtype or torch.float32),
        out=_operand_of(out_strides, problem.out_dtype),
        grouping=GROUPINGS.index(problem.grouping),
        experts=problem.experts,
        rows=problem.rows,
        columns=problem.columns,
        groups=problem.groups,
        tiling=tiling,
    )
