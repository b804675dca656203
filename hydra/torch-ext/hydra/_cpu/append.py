"""For the CPU backend: writing new keys and values into the cache, with the rotary embedding."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call.arguments import Extras, Options
from .._call.checks import FP8
from .._call.scales import scale_of
from .layout import capacity, place


def append(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> Tensor:
    """Returns q, rotated. All tensors are tokens first."""
    new_k, new_v, kv_lengths, block_table = extras.new_k, extras.new_v, extras.kv_lengths, extras.block_table
    assert new_k is not None and new_v is not None and kv_lengths is not None
    room = capacity(k.transpose(1, 2), extras)
    cached = kv_lengths.long().clamp(0, room)[:, None]
    positions = cached + torch.arange(new_k.shape[1], device="cpu")
    if extras.rotary_cos is not None and extras.rotary_sin is not None:
        steps = torch.arange(q.shape[1], device="cpu") * options.queries_advance
        q = _rotated(q, cached + steps, extras.rotary_cos, extras.rotary_sin, options.rotary_interleaved).to(q.dtype)
        new_k = _rotated(new_k, positions, extras.rotary_cos, extras.rotary_sin, options.rotary_interleaved)
    if k.dtype == FP8:
        new_k = _quantised(new_k, scale_of(extras.k_scales, options.k_scale, slice(None)))
        new_v = _quantised(new_v, scale_of(extras.v_scales, options.v_scale, slice(None)))

    cache_batch_idx = range(len(q)) if extras.cache_batch_idx is None else extras.cache_batch_idx.tolist()
    # Every token has its slot before any is written, so an error leaves the cache as it was.
    slots = {
        row: _slots(k, block_table, row, at, positions[row], room) for row, at in enumerate(cache_batch_idx) if at >= 0
    }
    for row, index in slots.items():
        k[index] = new_k[row].to(k.dtype)
        v[index] = new_v[row].to(v.dtype)
    return q


def _slots(
    k: Tensor, block_table: Tensor | None, row: int, at: int, positions: Tensor, room: int
) -> tuple[Tensor, Tensor]:
    """An index into the cache for the new tokens of a batch row, whose row in the cache or the table is `at`."""
    if not len(positions):
        return positions, positions
    rows = len(k if block_table is None else block_table)
    if at >= rows:
        raise ValueError(f"cache_batch_idx is {at} for row {row}, but there are only {rows} rows to append to")
    if positions[-1] >= room:
        raise ValueError(f"cache_seqlens leaves row {row} no room for {len(positions)} tokens: it holds only {room}")
    present, num_pages, tokens = place(k.transpose(1, 2), block_table, slice(at, at + 1), positions)
    if not present.all():
        raise ValueError(f"block_table has no page for token {int(positions[~present][0])} of row {row}")
    return num_pages, tokens


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, rotary_interleaved: bool) -> Tensor:
    pairs, x = cos.shape[1], x.to(torch.float32, copy=True)
    cos, sin = (angles[positions.clamp(max=len(angles) - 1)][:, :, None].float() for angles in (cos, sin))
    turned = x[..., : 2 * pairs]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if rotary_interleaved else (turned[..., :pairs], turned[..., pairs:])
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return x


def _quantised(x: Tensor, scale: Tensor) -> Tensor:
    """Still in fp32, but within e4m3's range."""
    return (x.float() / scale[:, None, :, None]).clamp(-448, 448)
