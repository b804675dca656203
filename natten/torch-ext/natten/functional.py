"""The functions, with the signatures of NATTEN 0.21, and the unfused ones of earlier releases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import _merge
from ._call import packing
from ._call.arguments import Inputs
from ._call.checks import Flags, Sizes, check_attention, check_neighborhood
from ._call.schedules import Schedule
from ._compatibility import (
    na1d_qk_with_bias,
    na2d_qk_with_bias,
    natten1dav,
    natten1dqk,
    natten1dqkrpb,
    natten2dav,
    natten2dqk,
    natten2dqkrpb,
    natten3dav,
    natten3dqk,
    natten3dqkrpb,
)
from ._route.dispatch import attend
from ._unfused.functions import na1d_av, na1d_qk, na2d_av, na2d_qk, na3d_av, na3d_qk

__all__ = [
    "attention",
    "merge_attentions",
    "na1d",
    "na1d_av",
    "na1d_qk",
    "na1d_qk_with_bias",
    "na2d",
    "na2d_av",
    "na2d_qk",
    "na2d_qk_with_bias",
    "na3d",
    "na3d_av",
    "na3d_qk",
    "natten1dav",
    "natten1dqk",
    "natten1dqkrpb",
    "natten2dav",
    "natten2dqk",
    "natten2dqkrpb",
    "natten3dav",
    "natten3dqk",
    "natten3dqkrpb",
    "neighborhood_attention_generic",
]


def neighborhood_attention_generic(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = 1,
    dilation: Sizes | None = 1,
    is_causal: Flags = False,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    attention_kwargs: dict[str, Any] | None = None,
    backend: str | None = None,
    q_tile_shape: Sequence[int] | None = None,
    kv_tile_shape: Sequence[int] | None = None,
    backward_q_tile_shape: Sequence[int] | None = None,
    backward_kv_tile_shape: Sequence[int] | None = None,
    backward_kv_splits: Sequence[int] | None = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: Schedule = None,
    torch_compile: bool = False,
    return_lse: bool = False,
    *,
    rpb: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    additional_padding_mask: Tensor | None = None,
    grid_sizes: Tensor | None = None,
    circular: Flags = False,
    precision: str | None = None,
    xformers_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Attend from each token of a grid to a window of tokens around it. `na1d`, `na2d` and `na3d` are this function.

    The window arguments take one value for all axes or one for each. At a border the window shifts, and keeps its size.
    The arguments from `attention_kwargs` to `torch_compile`, and `xformers_kwargs`, tune NATTEN's own back ends, and
    have no effect here.

    Args:
        query: `[B, *grid, H, D]` with 1 to 3 grid axes and any strides, in bf16, fp16, fp32 or, on the CPU, fp64.
        key: `[B, *grid, Hkv, D]`. Query head `h` reads KV head `h // (H // Hkv)`. Along a causal axis, the keys' grid
            may be longer than the queries', which are then its last positions.
        value: `[B, *grid, Hkv, Dv]`.
        kernel_size: Keys in the window. An even window has one more before its centre than after.
        stride: This many neighbouring queries share the window of the middle one, or on a causal axis of the last.
        dilation: Distance between a window's keys.
        is_causal: Along such an axis, the window ends at the query and shrinks at the border.
        scale: Factor of the dot products. None and 0 mean `D ** -0.5`.
        additional_keys: `[B, N, Hkv, D]`, which every query sees, in the same softmax.
        additional_values: `[B, N, Hkv, Dv]`.
        return_lse: Also return the natural log of the softmax's denominator, `[B, *grid, H]` in fp32 (fp64 for fp64).
        rpb: `[H, 2 * K1 - 1, ...]` for window sizes `K`, in any of those dtypes: a bias that is added to the scaled
            scores. Along each axis its index is `(key - query) / dilation + K - 1`.
        key_padding_mask: bool `[B, *grid]`, True for the keys that no query sees, whatever they hold. Windows do not
            move. A query that is left without keys gets zeros, and an lse of `-inf`.
        additional_padding_mask: bool `[B, N]`, the same for the additional keys.
        grid_sizes: Integers `[B, axes]` on the query's device. Each sample is that corner of the keys' grid, and equals
            a call on it alone. Tokens outside are ignored, and get zeros. An axis that is shorter than its window is
            attended whole. A size outside the grid raises on the CPU, and makes its sample NaN on a GPU.
        circular: Along such an axis, the window wraps around the border instead of shifting.
        precision: "fp8" rounds 16-bit inputs to 8 bits for both products, which is faster for large windows and about
            3% off. It is for inference at head dims 64 and 128, and on a GPU it needs a Hopper.

    Returns:
        A contiguous `[B, *grid, H, Dv]`, or `(output, lse)`. Both are differentiable once.
    """
    inputs = (
        query,
        key,
        value,
        additional_keys,
        additional_values,
        rpb,
        key_padding_mask,
        None,
        None,
        additional_padding_mask,
        grid_sizes,
    )
    settings = kernel_size, stride, dilation, is_causal, circular, scale, backend, kernel_schedule, precision
    out, lse, _ = attend(check_neighborhood, inputs, settings, return_lse)
    return (out, lse) if return_lse else out


# As in NATTEN, the number of axes comes from the tensors, not from the name.
na1d = na2d = na3d = neighborhood_attention_generic


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    seqlens_Q: Tensor | None = None,
    seqlens_KV: Tensor | None = None,
    cumulative_seqlen_Q: Tensor | None = None,
    cumulative_seqlen_KV: Tensor | None = None,
    max_seqlen_Q: int | None = None,
    max_seqlen_KV: int | None = None,
    backend: str | None = None,
    q_tile_size: int | None = None,
    kv_tile_size: int | None = None,
    backward_q_tile_size: int | None = None,
    backward_kv_tile_size: int | None = None,
    backward_kv_splits: int | None = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: Schedule = None,
    torch_compile: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attend from every query to every key. A query without keys gets zeros, and an lse of `-inf`.

    For sequences packed end to end in a batch of 1, give both `seqlens`, or both `cumulative_seqlen` and both maxima.
    Tokens after the last sequence are padding: they have no keys, and get zero gradients.
    The arguments from `backend` to `torch_compile` tune NATTEN's own back ends, and have no effect here.

    Args:
        query: `[B, Nq, H, D]`.
        key: `[B, Nk, Hkv, D]`.
        value: `[B, Nk, Hkv, Dv]`.
        is_causal: Query `i` of a sequence sees its keys 0 to `i`, whatever the two lengths.
        scale: Factor of the dot products. None and 0 mean `D ** -0.5`.
        seqlens_Q: int32 on the query's device: the queries of each sequence. `seqlens_KV` counts the keys.
        cumulative_seqlen_Q: The same as running sums, after a leading 0. Likewise `cumulative_seqlen_KV`.
        max_seqlen_Q: Required with the running sums, like `max_seqlen_KV`. The result does not depend on either.
        return_lse: Also return the natural log of the softmax's denominator, `[B, Nq, H]`.

    Returns:
        A contiguous `[B, Nq, H, Dv]`, or `(output, lse)`.
    """
    cu_seqlens_q, cu_seqlens_k = packing.offsets(
        query, key, (seqlens_Q, seqlens_KV), (cumulative_seqlen_Q, cumulative_seqlen_KV), (max_seqlen_Q, max_seqlen_KV)
    )
    settings = is_causal, scale, backend, kernel_schedule
    inputs = Inputs(query, key, value, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    out, lse, _ = attend(check_attention, inputs, settings, return_lse)
    return (out, lse) if return_lse else out


def merge_attentions(
    outputs: Sequence[Tensor], lse_tensors: Sequence[Tensor], torch_compile: bool = True, use_autograd_fix: bool = True
) -> tuple[Tensor, Tensor]:
    """Combine attention over disjoint sets of keys into attention over their union.

    A branch whose lse is `-inf` is empty, whatever its output holds. Gradients are exact for branches that propagate
    the gradient of their lse, as this package's do, so `use_autograd_fix` has no effect, and neither has
    `torch_compile`.

    Args:
        outputs: Two or more contiguous tensors `[B, N, H, Dv]`.
        lse_tensors: Their log-sum-exps, `[B, N, H]`.

    Returns:
        `(output, lse)`.
    """
    return _merge.merge(outputs, lse_tensors)
