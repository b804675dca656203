"""The products of quantised rows, and their operators. Those are opaque to tracers, and have no gradients."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .._library import define
from .._linear_checks import check_dense, check_grouped, check_limits
from .._operands import Grouping, Multiply, Operands, new_result
from . import calls

OPERANDS = "Tensor codes, Tensor scales, Tensor weight_codes, Tensor weight_scales"


def _product(name: str, title: str, vector: str, grouping: Grouping, check: Callable[..., None]) -> calls.Function:
    """Define the operator `name` of the public function `title`. `vector` declares its last tensor."""

    def prepare(*arguments: Any) -> Multiply:
        *tensors, out_dtype = arguments
        operands = Operands(*tensors)
        check_limits(operands.codes, operands.weight_codes)
        if operands.codes.numel() == 0:
            return lambda codes, scales, weight_codes, *_: new_result(codes, weight_codes, out_dtype)
        return calls.backend(operands.codes).prepare(operands, grouping, out_dtype)

    def run(*arguments: Any) -> Tensor:
        check(*arguments)  # An exported graph may be given other tensors than it was traced with.
        tensors = arguments[:-1]
        return calls.prepared_call(product, tensors, arguments[-1:])(*tensors)

    def results(codes: Tensor, scales: Tensor, weight_codes: Tensor, *rest: Any) -> Tensor:
        return new_result(codes, weight_codes, rest[-1])

    signature = f"({OPERANDS}, {vector}, ScalarType out_dtype) -> Tensor"
    operator = define(name, signature, run=run, results=results, title=title)
    product: calls.Function = calls.Function(check=check, prepare=prepare, operator=operator)
    return product


def _grouped(grouping: Grouping) -> calls.Function:
    return _product(
        name=f"fp8_linear_by_{grouping.value}",
        title="fp8_grouped_linear",
        vector=f"Tensor {grouping.value}",
        grouping=grouping,
        check=partial(check_grouped, grouping.value),
    )


DENSE = _product("fp8_linear", title="fp8_linear", vector="Tensor? bias", grouping=Grouping.DENSE, check=check_dense)
BY_COUNTS = _grouped(Grouping.COUNTS)
BY_OFFSETS = _grouped(Grouping.OFFSETS)
