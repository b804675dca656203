"""The kernels' arguments. A launch gives the tensors under their names in `Operands`, and `out`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._common.device.numerics import INTERPRETED
from .._common.parameters import ALIGNED, Fixed, PerCall, Type, int64, pointer
from .._device.records import Codes, Job, Scales, Sizes, Vector
from .layouts import Strides
from .problem import Call


def codes_of(name: str, strides: Strides, has_experts: bool) -> Codes:
    return Codes(
        pointer=pointer(name, torch.float8_e4m3fn, ALIGNED),
        stride_expert=int64(strides.expert if has_experts else 0, ALIGNED),
        stride_row=int64(strides.row, ALIGNED),
    )


def scales_of(name: str, dtype: torch.dtype, strides: Strides, has_experts: bool) -> Scales:
    return Scales(
        pointer=_bytes_pointer(name) if dtype == torch.float8_e8m0fnu else pointer(name, dtype, dtype.itemsize),
        stride_expert=int64(strides.expert if has_experts else 0),
        stride_row=int64(strides.row),
        stride_column=int64(strides.column),
    )


def _bytes_pointer(name: str) -> Any:
    """Describe e8m0 scales, which Triton has no type for. Its interpreter needs a tensor, and a launch an address."""
    return PerCall(name, Type("*u8"), convert=(lambda x: x.view(torch.uint8)) if INTERPRETED else Tensor.data_ptr)


def job_of(call: Call, block_m: int) -> Job:
    problem = call.problem
    vector = Vector(pointer=pointer("vector", call.vector_dtype), stride=int64(call.vector_stride))
    absent = Vector(pointer=None, stride=None)
    return Job(
        scales=scales_of("scales", call.scales_dtype, call.scales, has_experts=problem.outer > 1),
        weight_scales=scales_of("weight_scales", call.weight_scales_dtype, call.weight_scales, has_experts=True),
        bias=vector if problem.is_dense else absent,
        bounds=absent if problem.is_dense else vector,
        out=pointer("out", problem.out_dtype, ALIGNED),
        sizes=Sizes(
            rows=problem.rows,
            # A multiple of 8 lets each thread store 16 bytes at once.
            columns=Fixed(problem.columns, Type("i32", divisor=8 if problem.columns % 8 == 0 else 1)),
            groups=problem.groups,
            experts=problem.experts,
            row_tiles=problem.row_tiles(block_m),
        ),
    )
