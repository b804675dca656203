"""A stateless layer for `kernels.kernelize`, which lends its `forward` to a module of the model.

The producers have none: they return codes and scales where a model's norm or activation returns one tensor.
"""

from __future__ import annotations

from torch import Tensor, nn

from ._linear import fp8_linear
from ._producers import quantize_fp8_block128_bf16


class FP8Linear(nn.Module):
    """For a linear layer whose weight is e4m3, with fp32 scales for blocks of 128x128. It quantises its input."""

    has_backward = False
    can_torch_compile = True

    weight: Tensor
    weight_scale_inv: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        codes, scales = quantize_fp8_block128_bf16(input, scale_layout="column")
        return fp8_linear(codes, scales, self.weight, self.weight_scale_inv, self.bias, out_dtype=input.dtype)
