"""The family that is torch's blockwise scaled matmul. It takes only operands that it can read where they are."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .._common.families import Accepted, Declined
from .._layouts import GROUP
from .problem import Call, Problem

NAME = "cuBLAS"
# With these rows, our widest tiles cannot share the GPU out evenly, and our narrow ones are slower than cuBLAS's.
ROWS = range(512, 1024)
# Ours finishes a tile sooner, which matters in a short sum.
MIN_GROUPS = 32
# A call costs the host about 50 microseconds, in which the GPU does this many multiplications.
MIN_MULTIPLICATIONS = 3 * 10**10


def is_faster(problem: Problem) -> bool:
    """Sweep: `cublas`."""
    multiplications = problem.rows * problem.columns * problem.groups * GROUP
    return problem.rows in ROWS and problem.groups >= MIN_GROUPS and multiplications >= MIN_MULTIPLICATIONS


def why_not(call: Call) -> str:
    problem = call.problem
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if not call.gpu.is_hopper or cuda < (12, 9):
        return "it needs a Hopper, and a torch for CUDA 12.9 or later"
    if not problem.is_dense or call.vector_dtype is not None:
        return "it takes no experts and no bias"
    # It silently misreads weight scales whose rows are not whole fours.
    if problem.rows % 4 or problem.groups % 4 or problem.columns % GROUP:
        return "it needs rows in multiples of 4, K of 512, and N of 128"
    if call.scales_dtype != torch.float32 or call.weight_scales_dtype != torch.float32:
        return "it takes only fp32 scales"
    k = problem.groups * GROUP
    strides = call.codes.row, call.weight_codes.row, call.scales[1:], call.weight_scales[1:]
    if strides != (k, k, (1, problem.rows), (problem.groups, 1)):
        return "it needs scales in the column layout, and the other operands contiguous"
    return "" if is_faster(problem) else "ours are faster"


def prepare(call: Call) -> Accepted | Declined:
    if reason := why_not(call):
        return Declined(NAME, reason)
    problem = call.problem

    def run(codes: Tensor, scales: Tensor, weight_codes: Tensor, weight_scales: Tensor, *_: object) -> Tensor:
        product = functional.scaled_mm(
            codes.view(problem.rows, -1),
            weight_codes.T,
            _aligned(scales.as_strided((problem.rows, problem.groups), (1, problem.rows))),
            functional.ScalingType.BlockWise1x128,
            _aligned(weight_scales.as_strided((problem.groups, problem.columns // GROUP), (1, problem.groups))),
            functional.ScalingType.BlockWise128x128,
            output_dtype=problem.out_dtype,
        )
        return product if codes.dim() == 2 else product.view(call.out.shape)

    return Accepted(NAME, (), run)


def _aligned(scales: Tensor) -> Tensor:
    return scales if scales.data_ptr() % 16 == 0 else scales.clone()
