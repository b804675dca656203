"""Dense masked attention: the definition that the tests and benchmarks judge by. It imports nothing of the package."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def axis_mask(length: int, window: int, stride: int, dilation: int, causal: bool, queries: Tensor) -> Tensor:
    """`[len(queries), length]`: whether a query sees a key."""
    query, key = queries[:, None], torch.arange(length, device=queries.device)
    group, place, key_place = query % dilation, query // dilation, key // dilation
    members = (key % dilation == group).sum(1, keepdim=True)
    leader = torch.minimum(place - place % stride + (stride - 1 if causal else stride // 2), members - 1)
    if causal:
        near = (key_place <= place) & (leader - key_place < window)
    else:
        before, after = window // 2, (window - 1) // 2
        centre = torch.minimum(leader.clamp(min=before), members - 1 - after)
        near = (centre - before <= key_place) & (key_place <= centre + after)
    return near & (key % dilation == group)


def neighborhood_mask(
    grid: Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    queries: Tensor | None = None,
) -> Tensor:
    """`[queries, tokens]` over the flattened grid, for the given flat indices or for all."""
    if queries is None:
        queries = torch.arange(math.prod(grid))
    settings = [[x] * len(grid) if isinstance(x, int) else x for x in (kernel_size, stride, dilation, is_causal)]
    mask = torch.ones(len(queries), 1, dtype=torch.bool, device=queries.device)
    for axis, length in enumerate(grid):
        window, step, gap, causal = (setting[axis] for setting in settings)
        along = axis_mask(length, window, step, gap, bool(causal), queries // math.prod(grid[axis + 1 :]) % length)
        mask = (mask[:, :, None] & along[:, None, :]).flatten(1)
    return mask


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Output and lse, computed in the inputs' dtype. Tensors are `[B, *grid, H, D]`; `mask` is queries by keys."""
    shape, mask = q.shape[:-1], mask.to(q.device)
    q, k, v = (x.flatten(1, -3) for x in (q, k, v))
    if additional_keys is not None and additional_values is not None:
        k, v = torch.cat([k, additional_keys], 1), torch.cat([v, additional_values], 1)
        mask = torch.cat([mask, mask.new_ones(len(mask), additional_keys.shape[1])], 1)
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bqhk", q, k) * (scale or q.shape[-1] ** -0.5)
    blind = ~mask.any(1)[:, None]  # Such a query gets zeros, and an lse of -inf.
    scores = scores.masked_fill(~(mask | blind)[:, None], -math.inf)
    out = torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), v).masked_fill(blind[:, None], 0)
    return out.reshape(*shape, v.shape[-1]), scores.logsumexp(-1).masked_fill(blind, -math.inf).reshape(shape)
