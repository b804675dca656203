"""Quantising a weight in blocks of 128x128."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ._layouts import GROUP, MAX_CODE, MIN_SCALE
from ._library import define
from ._linear_checks import FLOATS, check_dtype, check_weight_shape, weight_scales_shape
from ._weight_parts import row_chunks


def quantize_weight_fp8_block128(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise `[N, K]` to e4m3 codes `[N, K]` and fp32 scales `[ceil(N / 128), K / 128]`, by the producers' formula.

    The weights of experts, `[E, N, K]`, keep their first dim. This is meant to run once, when a model is loaded. FP8
    checkpoints store the same scales as `weight_scale_inv`.
    """
    check_dtype("weight", weight, FLOATS)
    check_weight_shape("weight", weight, has_experts=weight.dim() > 2)
    return _operator(weight)


def _new_results(weight: Tensor) -> tuple[Tensor, Tensor]:
    codes = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
    return codes, weight.new_empty(weight_scales_shape(weight), dtype=torch.float32)


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = _new_results(weight)
    for matrices in zip(weight, codes, scales) if weight.dim() == 3 else [(weight, codes, scales)]:
        _quantize_matrix(*matrices)
    return codes, scales


def _quantize_matrix(weight: Tensor, codes: Tensor, scales: Tensor) -> None:
    n, k = weight.shape
    largest = scales.new_full((), MAX_CODE)  # CUDA would multiply by the reciprocal of a Python number.
    for rows, bands in row_chunks(n, k):
        values = weight[rows].float()
        blocks = functional.pad(values, (0, 0, 0, -len(values) % GROUP)).reshape(-1, GROUP, k // GROUP, GROUP)
        scales[bands] = (blocks.abs().amax((1, 3)) / largest).clamp(min=MIN_SCALE)
        quotients = (blocks / scales[bands, None, :, None]).clamp(-MAX_CODE, MAX_CODE)
        codes[rows] = quotients.reshape(-1, k)[: len(values)]


_operator = define(
    "quantize_weight_fp8_block128",
    "(Tensor weight) -> (Tensor, Tensor)",
    run=_quantize,
    results=_new_results,
)
