"""Linear layers whose weights are in e4m3, with a scale for each block of 128x128.

A weight is `[N, K]`, for any `N` and a `K` that is a multiple of 128. Its scales are `[ceil(N / 128), K / 128]`, in
fp32, bf16 or e8m0. Products are summed on the tensor cores within each block of 128, and in fp32 across the blocks.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._common.torch_state import autocast, is_autocasting
from ._route.dispatch import call
from ._route.functions import BY_COUNTS, BY_OFFSETS, DENSE
from ._route.trainable import LINEAR


def fp8_linear(
    codes: Tensor,
    scales: Tensor,
    weight_codes: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Return `x @ weight.T + bias`, where `codes` and `scales` are a producer's `[..., K]` result in any layout."""
    return call(DENSE, (codes, scales, weight_codes, weight_scales, bias), out_dtype)


def fp8_grouped_linear(
    codes: Tensor,
    scales: Tensor,
    weight_codes: Tensor,
    weight_scales: Tensor,
    *,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Multiply each expert's rows by its own weight, of `[E, N, K]`. Rows that belong to no expert get zeros.

    With `counts`, the codes are `[E, T, K]`, and an expert has its first `counts[e]` rows. With `offsets`, they are
    `[rows, K]`, and an expert's rows end at `offsets[e]`, where the next one's begin. On a GPU, the host reads neither.
    """
    if (counts is None) == (offsets is None):
        raise ValueError("exactly one of counts and offsets must be given")
    if offsets is None:
        return call(BY_COUNTS, (codes, scales, weight_codes, weight_scales, counts), out_dtype)
    return call(BY_OFFSETS, (codes, scales, weight_codes, weight_scales, offsets), out_dtype)


def linear(input: Tensor, weight_codes: Tensor, weight_scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """Quantise a bf16 or fp16 `input`, and return `input @ weight.T + bias` in its dtype.

    `input` and `bias` have gradients, in which the quantising counts as the identity. The weight must be frozen.
    """
    if torch.compiler.is_dynamo_compiling() or is_autocasting():
        input = autocast(input)
    return call(LINEAR, (input, weight_codes, weight_scales, bias))
