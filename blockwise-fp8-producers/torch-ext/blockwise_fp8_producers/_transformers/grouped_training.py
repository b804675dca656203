"""What `linear` is to one weight, for experts: it quantises its input, and has a gradient for it.

Both passes are operators, so a compiled graph can hold them. The backward pass reads the offsets on the host.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._library import define
from .._linear import fp8_grouped_linear
from .._producers import quantize_fp8_block128_bf16
from .._route.calls import backend
from .._route.frozen import recorder
from .linears import LAYOUT

OPERANDS = "Tensor weight_codes, Tensor weight_scales, Tensor offsets"
FROZEN = (
    "the derivative of FP8 experts in their weights and scales is not implemented: call requires_grad_(False) on them, "
    "and keep them out of LoRA's target_modules, where 'all-linear', gate_proj, up_proj and down_proj include them"
)


def _product(input: Tensor, weight_codes: Tensor, weight_scales: Tensor, offsets: Tensor) -> Tensor:
    produced = quantize_fp8_block128_bf16(input.detach(), scale_layout=LAYOUT)
    weight = weight_codes.detach(), weight_scales.detach()
    return fp8_grouped_linear(*produced, *weight, offsets=offsets, out_dtype=input.dtype)


def _input_gradient(grad: Tensor, weight_codes: Tensor, weight_scales: Tensor, offsets: Tensor) -> Tensor:
    """Only one expert's weight at a time is widened to the gradient's dtype."""
    result = grad.new_zeros(grad.shape[0], weight_codes.shape[2])
    dequantise = backend(grad).dequantise
    ends = offsets.tolist()
    for expert, (start, end) in enumerate(zip([0, *ends], ends)):
        if start < end:
            weight = dequantise(weight_codes[expert], weight_scales[expert], grad.dtype)
            torch.mm(grad[start:end], weight, out=result[start:end])
    return result


_input_gradient_operator = define(
    "experts_linear_backward",
    f"(Tensor grad, {OPERANDS}) -> Tensor",
    run=_input_gradient,
    results=lambda grad, weight_codes, *_: grad.new_empty(grad.shape[0], weight_codes.shape[2]),
    title="the gradient of FP8 experts",
)


grouped_linear = define(
    "experts_linear",
    f"(Tensor input, {OPERANDS}) -> Tensor",
    run=_product,
    results=lambda input, weight_codes, *_: input.new_empty(input.shape[0], weight_codes.shape[1]),
    record=recorder(_input_gradient_operator, FROZEN),
)
