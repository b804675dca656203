"""The unfused operators that compute scores and aggregate values, with the signatures of NATTEN 0.17."""

from __future__ import annotations

from torch import Tensor

from .._call.checks import Flags, Sizes
from .operations import Window, aggregate, scores


def na1d_qk(
    query: Tensor,
    key: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_keys: Tensor | None = None,
    is_causal: Flags = False,
    rpb: Tensor | None = None,
) -> Tensor:
    """Compute each query's dot products with the keys of its window, with no scale and no softmax.

    Args:
        query: Heads first: `[B, H, *grid, D]` with any strides, in bf16, fp16, fp32 or, on the CPU, fp64.
        key: A tensor of the same shape.
        kernel_size: It must be odd. Otherwise it, `dilation` and `is_causal` are those of `na1d`.
        additional_keys: `[B, H, N, D]`, which every query sees.
        rpb: `[H, 2 * K1 - 1, ...]`, which is added to the products within the window, as in `na1d`.

    Returns:
        `[B, H, *grid, prod(K) + N]`: the window's slots, row-major from its start, and then the additional keys. Slots
        after the query on a causal axis are `-inf`.
    """
    window = Window(rank=1, kernel_size=kernel_size, dilation=dilation, is_causal=is_causal)
    return scores(query, key, window, additional_keys=additional_keys, rpb=rpb)


def na2d_qk(
    query: Tensor,
    key: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_keys: Tensor | None = None,
    is_causal: Flags = False,
    rpb: Tensor | None = None,
) -> Tensor:
    """Compute the scores of `na1d_qk` on a grid of 2 axes."""
    window = Window(rank=2, kernel_size=kernel_size, dilation=dilation, is_causal=is_causal)
    return scores(query, key, window, additional_keys=additional_keys, rpb=rpb)


def na3d_qk(
    query: Tensor,
    key: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_keys: Tensor | None = None,
    is_causal: Flags = False,
    rpb: Tensor | None = None,
) -> Tensor:
    """Compute the scores of `na1d_qk` on a grid of 3 axes."""
    window = Window(rank=3, kernel_size=kernel_size, dilation=dilation, is_causal=is_causal)
    return scores(query, key, window, additional_keys=additional_keys, rpb=rpb)


def na1d_av(
    attn: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_values: Tensor | None = None,
    is_causal: Flags = False,
) -> Tensor:
    """Compute each query's weighted sum of the values in its window. The weights may be any numbers.

    Args:
        attn: The weights, laid out as the result of `na1d_qk`. They are cast to the dtype of `value`. Slots after the
            query on a causal axis are ignored.
        value: `[B, H, *grid, Dv]`.
        additional_values: `[B, H, N, Dv]`.

    Returns:
        A contiguous `[B, H, *grid, Dv]`.
    """
    window = Window(rank=1, kernel_size=kernel_size, dilation=dilation, is_causal=is_causal)
    return aggregate(attn, value, window, additional_values=additional_values)


def na2d_av(
    attn: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_values: Tensor | None = None,
    is_causal: Flags = False,
) -> Tensor:
    """Compute the weighted sums of `na1d_av` on a grid of 2 axes."""
    window = Window(rank=2, kernel_size=kernel_size, dilation=dilation, is_causal=is_causal)
    return aggregate(attn, value, window, additional_values=additional_values)


def na3d_av(
    attn: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_values: Tensor | None = None,
    is_causal: Flags = False,
) -> Tensor:
    """Compute the weighted sums of `na1d_av` on a grid of 3 axes."""
    window = Window(rank=3, kernel_size=kernel_size, dilation=dilation, is_causal=is_causal)
    return aggregate(attn, value, window, additional_values=additional_values)
