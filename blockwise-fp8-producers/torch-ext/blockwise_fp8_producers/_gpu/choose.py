"""The choice between the kernel families. No other module knows that there are several."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common import runtime
from .._common.families import Accepted, Run, report
from .._operands import Grouping, Multiply, Operands
from . import cublas, hopper, portable
from .layouts import realigned
from .problem import Call, call_of, problem_of, walkable_strides


def prepare(operands: Operands, grouping: Grouping, out_dtype: torch.dtype) -> Multiply:
    problem = problem_of(operands, grouping, out_dtype)
    loose = [name for name, strides in walkable_strides(operands, problem).items() if strides is None]
    call = call_of(_with_copies(operands, loose), problem)
    multiply = _on_its_device(_choose(call), index=operands.codes.get_device())
    if not loose:
        return multiply
    return lambda *tensors: multiply(*_with_copies(Operands(*tensors), loose))


def _with_copies(operands: Operands, names: list[str]) -> Operands:
    copies = {name: getattr(operands, name).clone(memory_format=torch.contiguous_format) for name in names}
    return operands._replace(**copies)


def _choose(call: Call) -> Run:
    """Return `run(codes, scales, weight_codes, weight_scales, vector, stream)`, which returns the result."""
    operation = "fp8_linear" if call.problem.is_dense else "fp8_grouped_linear"
    declined = []
    for family in (cublas, hopper):
        answer = family.prepare(call)
        if isinstance(answer, Accepted):
            break
        declined.append(answer)
    else:
        answer = portable.prepare(call)
    report(operation, answer, *declined)
    return answer.run


def _on_its_device(run: Run, index: int) -> Multiply:
    """Wrap a family's run with what may differ between calls that were prepared together."""

    def multiply(codes: Tensor, scales: Tensor, weight_codes: Tensor, weight_scales: Tensor, vector: Tensor) -> Tensor:
        if (codes.data_ptr() | weight_codes.data_ptr()) & 15:
            codes = realigned(codes)
            weight_codes = realigned(weight_codes)
        if runtime.current_device() == index:
            return run(codes, scales, weight_codes, weight_scales, vector, runtime.current_stream(index))
        with torch.cuda.device(index):
            return run(codes, scales, weight_codes, weight_scales, vector, runtime.current_stream(index))

    return multiply
