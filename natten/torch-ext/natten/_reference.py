"""Dense masked attention: the definition that the tests and benchmarks judge by. It imports nothing of the package."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def axis_mask(length: int, window: int, stride: int, dilation: int, causal: bool, queries: Tensor) -> Tensor:
    """Return whether each of `queries` sees each key of one axis, as `[len(queries), length]`."""
    query = queries[:, None]
    key = torch.arange(length, device=queries.device)
    group = query % dilation
    place = query // dilation
    key_place = key // dilation
    # This is the length of each query's dilation group.
    members = (key % dilation == group).sum(1, keepdim=True)
    # The queries of a stride group all take the window of their leader.
    leader = torch.minimum(place - place % stride + (stride - 1 if causal else stride // 2), members - 1)
    if causal:
        near = (key_place <= place) & (leader - key_place < window)
    else:
        before = window // 2
        after = (window - 1) // 2
        centre = torch.minimum(leader.clamp(min=before), members - 1 - after)
        near = (members <= window) | ((centre - before <= key_place) & (key_place <= centre + after))
    return near & (key % dilation == group)


def ring_slots(length: int, window: int, stride: int, dilation: int, queries: Tensor) -> Tensor:
    """Return each pair's place in the bias table along a circular axis, or -1 if the query does not see the key."""
    slots = queries.new_full((len(queries), length), -1)
    leader = stride // 2 - queries // dilation % stride
    steps = leader[:, None] + torch.arange(-(window // 2), (window + 1) // 2, device=queries.device)
    return slots.scatter(1, (queries[:, None] + steps * dilation) % length, steps + window - 1)


def axis_slots(
    grid: Sequence[int], queries: Tensor | None, *window: int | Sequence[int]
) -> Iterator[tuple[int, Tensor]]:
    """Yield the bias table's size along each axis, and each pair's place in it, or -1 for a hidden pair.

    `window` is `kernel_size, stride, dilation, is_causal, circular`.
    """
    if queries is None:
        queries = torch.arange(math.prod(grid))
    settings = _per_axis(grid, *window)
    for axis, length in enumerate(grid):
        size, stride, axis_dilation, causal, circular = (setting[axis] for setting in settings)
        own = queries // math.prod(grid[axis + 1 :]) % length
        if circular and size * axis_dilation <= length:  # A shorter axis is attended whole, so nothing wraps.
            yield 2 * size - 1, ring_slots(length, size, stride, axis_dilation, own)
        else:
            slots = (torch.arange(length, device=own.device) - own[:, None]) // axis_dilation + size - 1
            yield (
                2 * size - 1,
                slots.masked_fill(~axis_mask(length, size, stride, axis_dilation, bool(causal), own), -1),
            )


def neighborhood_mask(
    grid: Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    queries: Tensor | None = None,
    circular: bool | Sequence[bool] = False,
) -> Tensor:
    """Return whether each query sees each key of the flattened grid. `queries` are flat indices, by default all."""
    per_axis = axis_slots(grid, queries, kernel_size, stride, dilation, is_causal, circular)
    mask, *others = (slots >= 0 for _, slots in per_axis)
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
    """Return each pair's bias, as `[H, queries, tokens]`. It means something only where `neighborhood_mask` is True."""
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
    additional_padding_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and lse, in the inputs' dtype. Tensors are `[B, *grid, H, D]`; `mask` is queries by keys."""
    shape = q.shape[:-1]
    mask = mask.to(q.device).expand(len(q), -1, -1)
    q, k, v = (x.flatten(1, -3) for x in (q, k, v))
    if key_padding_mask is not None:
        mask = mask & ~key_padding_mask.flatten(1)[:, None]
    if additional_keys is not None and additional_values is not None:
        k = torch.cat([k, additional_keys], 1)
        v = torch.cat([v, additional_values], 1)
        seen = mask.new_ones(*mask.shape[:2], additional_keys.shape[1])
        if additional_padding_mask is not None:
            seen = seen & ~additional_padding_mask[:, None]
        mask = torch.cat([mask, seen], 2)
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bqhk", q, k) * (scale or q.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + torch.nn.functional.pad(bias, (0, k.shape[1] - bias.shape[2])).transpose(0, 1)
    blind = ~mask.any(2, keepdim=True)  # Such a query gets zeros, and an lse of -inf.
    scores = scores.masked_fill(~(mask | blind)[:, :, None], -math.inf)
    out = torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), v).masked_fill(blind[..., None], 0)
    lse = scores.logsumexp(-1).masked_fill(blind, -math.inf)
    return out.reshape(*shape, v.shape[-1]), lse.reshape(shape)


def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: int | Sequence[int],
    *,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    rpb: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    additional_padding_mask: Tensor | None = None,
    grid_sizes: Tensor | None = None,
    offsets: Sequence[int] | None = None,
    **window: Any,
) -> tuple[Tensor, Tensor]:
    """Return the output and lse of `na1d`, `na2d` or `na3d` with any options, for finite inputs.

    The queries start at the tokens `offsets` of the keys' grid. By default they are its last ones.
    """
    grid = k.shape[1:-2]
    if offsets is None:
        offsets = [keys - queries for keys, queries in zip(grid, q.shape[1:-2])]
    stretch = tuple(slice(first, first + queries) for first, queries in zip(offsets, q.shape[1:-2]))
    outs = []
    lses = []
    for sample, sizes in enumerate([list(grid)] * len(q) if grid_sizes is None else grid_sizes.tolist()):
        row = slice(sample, sample + 1)
        corner = tuple(map(slice, sizes))
        # The corner's tokens are numbered in order, and all others are -1.
        numbers = torch.full(grid, -1)
        numbers[corner] = torch.arange(math.prod(sizes)).view(sizes)
        inside = numbers[stretch] >= 0
        queries = numbers[stretch][inside]
        if not len(queries):  # A sample without queries still needs keys, which nothing sees.
            sizes = list(grid)
            corner = tuple(map(slice, sizes))
        geometry = {"grid": sizes, "kernel_size": kernel_size, "queries": queries, **window}
        own_out, own_lse = masked_attention(
            q[row, inside],
            k[(row, *corner)],
            v[(row, *corner)],
            mask=neighborhood_mask(**geometry),
            scale=scale,
            additional_keys=None if additional_keys is None else additional_keys[row],
            additional_values=None if additional_values is None else additional_values[row],
            bias=None if rpb is None else position_bias(rpb, **geometry),
            key_padding_mask=None if key_padding_mask is None else key_padding_mask[(row, *corner)],
            additional_padding_mask=None if additional_padding_mask is None else additional_padding_mask[row],
        )
        inside = inside.to(q.device)
        outs.append(q.new_zeros(*q.shape[1:-1], v.shape[-1]).index_put((inside,), own_out[0]))
        lses.append(q.new_full(q.shape[1:-1], -math.inf).index_put((inside,), own_lse[0]))
    return torch.stack(outs), torch.stack(lses)


def window_keys(
    grid: Sequence[int],
    kernel_size: int | Sequence[int],
    dilation: int | Sequence[int],
    is_causal: bool | Sequence[bool],
) -> tuple[Tensor, Tensor]:
    """Return the key in each slot of each window, and whether the query sees it, both as `[tokens, slots]`."""
    keys = torch.zeros(1, 1, dtype=torch.int64)
    seen = torch.ones(1, 1, dtype=torch.bool)
    for length, window, axis_dilation, causal in zip(grid, *_per_axis(grid, kernel_size, dilation, is_causal)):
        along = axis_mask(length, window, 1, axis_dilation, bool(causal), torch.arange(length))
        # A stable sort brings the keys that a query sees to the front, in order.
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
    """Return what `na1d_qk`, `na2d_qk` and `na3d_qk` compute."""
    grid = query.shape[2:-1]
    q = query.flatten(2, -2)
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
    """Return what `na1d_av`, `na2d_av` and `na3d_av` compute."""
    grid = value.shape[2:-1]
    weights = attn.flatten(2, -2)
    keys, seen = (x.to(value.device) for x in window_keys(grid, kernel_size, dilation, is_causal))
    window_weights = weights[..., : keys.shape[1]].masked_fill(~seen, 0)
    extra_weights = weights[..., keys.shape[1] :]
    out = torch.einsum("bhqs,bhqsd->bhqd", window_weights, value.flatten(2, -2)[:, :, keys])
    return (out if additional_values is None else out + extra_weights @ additional_values).unflatten(2, grid)


def _per_axis(grid: Sequence[int], *settings: int | Sequence[int]) -> list[Sequence[int]]:
    return [[x] * len(grid) if isinstance(x, int) else x for x in settings]
