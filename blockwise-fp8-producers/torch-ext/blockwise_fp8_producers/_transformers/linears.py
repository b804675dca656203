"""The `forward` of a linear layer, and the quantised input that it takes in place of a tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._common.torch_state import autocast
from .._linear import fp8_linear, linear
from .._linear_checks import HALVES
from .._producers import quantize_fp8_block128_bf16
from .modules import Forward

LAYOUT = "column"


class Quantised:
    """A producer's result, on its way to linear layers. It is no tensor, so any other use of it raises an error."""

    def __init__(self, produced: tuple[Tensor, Tensor], dtype: torch.dtype) -> None:
        self.codes, self.scales = produced
        self.dtype = dtype

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def size(self, dim: int | None = None) -> Any:
        return self.codes.shape if dim is None else self.codes.shape[dim]


def quantise(x: Tensor) -> Quantised:
    return Quantised(quantize_fp8_block128_bf16(x, scale_layout=LAYOUT), x.dtype)


def is_inferring(module: nn.Module) -> bool:
    """Return whether no gradient will be needed. A checkpoint first runs a layer in training without gradients."""
    return not (torch.is_grad_enabled() or module.training)


def is_quantised_as_it_is(x: Any) -> bool:
    """Return whether a linear layer would quantise this tensor without casting it."""
    return isinstance(x, Tensor) and x.dtype in HALVES and autocast(x).dtype == x.dtype


class LinearForward(Forward):
    def run(self, input: Tensor | Quantised) -> Tensor:
        layer = self.module
        if isinstance(input, Quantised):
            weight = layer.weight, layer.weight_scale_inv
            return fp8_linear(input.codes, input.scales, *weight, layer.bias, out_dtype=input.dtype)
        if input.dtype not in HALVES:
            input = autocast(input)
        if input.dtype not in HALVES:
            return type(layer).forward(layer, input)
        return linear(input, layer.weight, layer.weight_scale_inv, layer.bias)
