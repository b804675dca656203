"""`linear`, which quantises its input and has gradients for that and for its bias."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._library import define
from .._linear_checks import check_linear
from .._operands import new_result
from .._producers import quantize_fp8_block128_bf16
from .._weight_parts import row_chunks
from . import calls
from .dispatch import call
from .frozen import recorder
from .functions import DENSE

# The backward pass widens so much of a weight at a time. Smaller parts would leave a GPU's last wave half empty.
WIDENED_ELEMENTS = 2**27
FROZEN = (
    "the derivative of linear in weight_codes and weight_scales is not implemented: call requires_grad_(False) on them"
)


def _quantise_and_multiply(input: Tensor, weight_codes: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
    codes, scales = quantize_fp8_block128_bf16(input, scale_layout="column")
    return call(DENSE, (codes, scales, weight_codes, weight_scales, bias), input.dtype)


def _run(*tensors: Any) -> Tensor:
    check_linear(*tensors)
    codes, scales = quantize_fp8_block128_bf16(tensors[0].detach(), scale_layout="column")
    operands = codes, scales, *tensors[1:]
    return calls.prepared_call(DENSE, operands, (tensors[0].dtype,))(*operands)


def _input_gradient(grad: Tensor, weight_codes: Tensor, weight_scales: Tensor) -> Tensor:
    """Return `grad @ weight`. The gradient is not quantised: the weight is widened to its dtype, a part at a time."""
    n, k = weight_codes.shape
    rows = grad.reshape(-1, n)
    result = grad.new_empty(*grad.shape[:-1], k)
    dequantise = calls.backend(grad).dequantise
    # A part is some of the weight's columns, so that no sum spans two parts.
    for columns, groups in row_chunks(k, n, WIDENED_ELEMENTS):
        weight = dequantise(weight_codes[:, columns], weight_scales[:, groups], grad.dtype)
        torch.mm(rows, weight, out=result.view(-1, k)[:, columns])
    return result


_input_gradient_operator = define(
    "linear_backward",
    "(Tensor grad, Tensor weight_codes, Tensor weight_scales) -> Tensor",
    run=_input_gradient,
    results=lambda grad, weight_codes, _: grad.new_empty(*grad.shape[:-1], weight_codes.shape[1]),
    title="the gradient of linear",
)


LINEAR = calls.Function(
    check=check_linear,
    prepare=lambda *tensors: _quantise_and_multiply,
    operator=define(
        "linear",
        "(Tensor input, Tensor weight_codes, Tensor weight_scales, Tensor? bias) -> Tensor",
        run=_run,
        results=lambda input, weight_codes, *_: new_result(input, weight_codes, input.dtype),
        record=recorder(_input_gradient_operator, FROZEN),
    ),
)
