"""For the CPU backend: writing new keys and values into the cache, with the rotary embedding."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call.arguments import Extras, Options
from .._call.checks import FP8
from .._call.scales import scale_of
from .layout import capacity, locate

E4M3_MAX = 448


def append(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> Tensor:
    """Write the new keys and values into the cache, and return q, rotated if asked. All tensors are tokens first."""
    new_k = extras.new_k
    new_v = extras.new_v
    kv_lengths = extras.kv_lengths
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
        row: _slots(k, extras, row, cache_row, positions[row])
        for row, cache_row in enumerate(cache_batch_idx)
        if cache_row >= 0
    }
    for row, index in slots.items():
        k[index] = new_k[row].to(k.dtype)
        v[index] = new_v[row].to(v.dtype)
    return q


def _slots(k: Tensor, extras: Extras, row: int, cache_row: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return an index into the cache for the new tokens of a batch row, or raise if one of them has no slot."""
    if not len(positions):
        return positions, positions
    k = k.transpose(1, 2)
    rows = len(k if extras.block_table is None else extras.block_table)
    room = capacity(k, extras)
    if cache_row >= rows:
        raise ValueError(f"cache_batch_idx is {cache_row} for row {row}, but there are only {rows} rows to append to")
    if extras.kv_lengths is not None and extras.kv_lengths[row].long() < 0:
        raise ValueError(f"cache_seqlens is negative for row {row}. To skip a row, give it a cache_batch_idx of -1")
    if positions[-1] >= room:
        raise ValueError(f"cache_seqlens leaves row {row} no room for {len(positions)} tokens: it holds only {room}")
    places = locate(k, extras.block_table, cache_row, positions)
    if not places.present.all():
        raise ValueError(f"block_table has no page for token {int(positions[~places.present][0])} of row {row}")
    return places.outer, places.tokens


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Return an fp32 copy of `x` with the rotary embedding of these positions."""
    pairs = cos.shape[1]
    x = x.to(torch.float32, copy=True)
    positions = positions.clamp(max=len(cos) - 1)
    cos = cos[positions][:, :, None].float()
    sin = sin[positions][:, :, None].float()
    a = x[..., 0 : 2 * pairs : 2] if interleaved else x[..., :pairs]
    b = x[..., 1 : 2 * pairs : 2] if interleaved else x[..., pairs : 2 * pairs]
    rotated_a = a * cos - b * sin
    rotated_b = b * cos + a * sin
    a[:] = rotated_a
    b[:] = rotated_b
    return x


def _quantised(x: Tensor, scale: Tensor) -> Tensor:
    """Return `x` over its scale, still in fp32 but within e4m3's range."""
    return (x.float() / scale[:, None, :, None]).clamp(-E4M3_MAX, E4M3_MAX)
