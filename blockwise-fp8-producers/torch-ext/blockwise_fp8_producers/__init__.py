"""Norms and activations fused with FP8 quantisation in groups of 128, and linear layers that take the result."""

from . import layers
from ._linear import fp8_grouped_linear, fp8_linear, linear
from ._producers import (
    adaptive_layer_norm_fp8_block128_bf16,
    gelu_tanh_bias_fp8_block128_bf16,
    gelu_tanh_fp8_block128_bf16,
    layer_norm_fp8_block128_bf16,
    quantize_fp8_block128_bf16,
    residual_add_rms_norm_fp8_block128_bf16,
    rms_norm_fp8_block128_bf16,
    silu_mul_fp8_block128_bf16,
    silu_mul_merged_fp8_block128_bf16,
)
from ._transformers import use_in_transformers
from ._weights import quantize_weight_fp8_block128

__all__ = [
    "adaptive_layer_norm_fp8_block128_bf16",
    "fp8_grouped_linear",
    "fp8_linear",
    "gelu_tanh_bias_fp8_block128_bf16",
    "gelu_tanh_fp8_block128_bf16",
    "layer_norm_fp8_block128_bf16",
    "layers",
    "linear",
    "quantize_fp8_block128_bf16",
    "quantize_weight_fp8_block128",
    "residual_add_rms_norm_fp8_block128_bf16",
    "rms_norm_fp8_block128_bf16",
    "silu_mul_fp8_block128_bf16",
    "silu_mul_merged_fp8_block128_bf16",
    "use_in_transformers",
]
