"""Dense masked attention: the definition that the tests and benchmarks judge by. It imports nothing of the package."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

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


def ring_slots(length: int, window: int, stride: int, dilation: int, queries: Tensor) -> Tensor:
    """`[len(queries), length]` on a circular axis: where a pair is in the bias table, or -1 if it does not meet."""
    slots = queries.new_full((len(queries), length), -1)
    leader = stride // 2 - queries // dilation % stride
    steps = leader[:, None] + torch.arange(-(window // 2), (window + 1) // 2, device=queries.device)
    return slots.scatter(1, (queries[:, None] + steps * dilation) % length, steps + window - 1)


def axis_slots(
    grid: Sequence[int], queries: Tensor | None, *window: int | Sequence[int]
) -> Iterator[tuple[int, Tensor]]:
    """For each axis, the bias table's size and what `ring_slots` gives, whether or not the axis is circular."""
    if queries is None:
        queries = torch.arange(math.prod(grid))
    settings = _per_axis(grid, *window)
    for axis, length in enumerate(grid):
        size, step, gap, causal, circular = (setting[axis] for setting in settings)
        own = queries // math.prod(grid[axis + 1 :]) % length
        if circular:
            yield 2 * size - 1, ring_slots(length, size, step, gap, own)
        else:
            slots = (torch.arange(length, device=own.device) - own[:, None]) // gap + size - 1
            yield 2 * size - 1, slots.masked_fill(~axis_mask(length, size, step, gap, bool(causal), own), -1)


def neighborhood_mask(
    grid: Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    queries: Tensor | None = None,
    circular: bool | Sequence[bool] = False,
) -> Tensor:
    """`[queries, tokens]` over the flattened grid, for the given flat indices or for all."""
    mask, *others = (x >= 0 for _, x in axis_slots(grid, queries, kernel_size, stride, dilation, is_causal, circular))
    for along in others:
        mask = (mask[:, :, None] & along[:, None, :]).flatten(1)
    return mask


def position_bias(
    rpb: Tensor,
    grid: Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    queries: Tensor | None = None,
    circular: bool | Sequence[bool] = False,
) -> Tensor:
    """`[H, queries, tokens]`. It means something only where `neighborhood_mask` is True."""
    (_, slots), *others = axis_slots(grid, queries, kernel_size, stride, dilation, is_causal, circular)
    for size, along in others:
        slots = (slots[:, :, None] * size + along[:, None, :]).flatten(1)
    return rpb.flatten(1)[:, slots.clamp(min=0).to(rpb.device)]


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Output and lse, computed in the inputs' dtype. Tensors are `[B, *grid, H, D]`; `mask` is queries by keys."""
    shape, mask = q.shape[:-1], mask.to(q.device)[None]
    q, k, v = (x.flatten(1, -3) for x in (q, k, v))
    if key_padding_mask is not None:
        mask = mask & ~key_padding_mask.flatten(1)[:, None]
    if additional_keys is not None and additional_values is not None:
        k, v = torch.cat([k, additional_keys], 1), torch.cat([v, additional_values], 1)
        mask = torch.cat([mask, mask.new_ones(*mask.shape[:2], additional_keys.shape[1])], 2)
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bqhk", q, k) * (scale or q.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + torch.nn.functional.pad(bias, (0, k.shape[1] - bias.shape[2])).transpose(0, 1)
    blind = ~mask.any(2, keepdim=True)  # Such a query gets zeros, and an lse of -inf.
    scores = scores.masked_fill(~(mask | blind)[:, :, None], -math.inf)
    out = torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), v).masked_fill(blind[..., None], 0)
    return out.reshape(*shape, v.shape[-1]), scores.logsumexp(-1).masked_fill(blind, -math.inf).reshape(shape)


def window_keys(
    grid: Sequence[int],
    kernel_size: int | Sequence[int],
    dilation: int | Sequence[int],
    is_causal: bool | Sequence[bool],
) -> tuple[Tensor, Tensor]:
    """`[tokens, slots]`: the key in each slot of each window, and whether the query sees it."""
    keys, seen = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1, dtype=torch.bool)
    for length, window, gap, causal in zip(grid, *_per_axis(grid, kernel_size, dilation, is_causal)):
        along = axis_mask(length, window, 1, gap, bool(causal), torch.arange(length))
        met, key = (x[:, :window] for x in along.sort(descending=True, stable=True))
        keys = (keys[:, None, :, None] * length + key[:, None]).flatten(2).flatten(0, 1)
        seen = (seen[:, None, :, None] & met[:, None]).flatten(2).flatten(0, 1)
    return keys, seen


def window_scores(
    query: Tensor,
    key: Tensor,
    kernel_size: int | Sequence[int],
    dilation: int | Sequence[int] = 1,
    additional_keys: Tensor | None = None,
    is_causal: bool | Sequence[bool] = False,
    rpb: Tensor | None = None,
) -> Tensor:
    """What `na2d_qk` and its kin compute."""
    grid, q = query.shape[2:-1], query.flatten(2, -2)
    keys, seen = (x.to(q.device) for x in window_keys(grid, kernel_size, dilation, is_causal))
    scores = q @ key.flatten(2, -2).mT
    if rpb is not None:
        scores = scores + position_bias(rpb, grid, kernel_size, 1, dilation, is_causal)
    scores = scores.gather(3, keys.expand(*q.shape[:2], -1, -1)).masked_fill(~seen, -math.inf)
    if additional_keys is not None:
        scores = torch.cat([scores, q @ additional_keys.mT], 3)
    return scores.unflatten(2, grid)


def window_sums(
    attn: Tensor,
    value: Tensor,
    kernel_size: int | Sequence[int],
    dilation: int | Sequence[int] = 1,
    additional_values: Tensor | None = None,
    is_causal: bool | Sequence[bool] = False,
) -> Tensor:
    """What `na2d_av` and its kin compute."""
    grid, weights = value.shape[2:-1], attn.flatten(2, -2)
    keys, seen = (x.to(value.device) for x in window_keys(grid, kernel_size, dilation, is_causal))
    near, far = weights[..., : keys.shape[1]].masked_fill(~seen, 0), weights[..., keys.shape[1] :]
    out = torch.einsum("bhqs,bhqsd->bhqd", near, value.flatten(2, -2)[:, :, keys])
    return (out if additional_values is None else out + far @ additional_values).unflatten(2, grid)


def _per_axis(grid: Sequence[int], *settings: int | Sequence[int]) -> list[Sequence[int]]:
    return [[x] * len(grid) if isinstance(x, int) else x for x in settings]
