"""A cache's tokens in order, for whatever needs more than one query's budget. It is PyTorch, with no host read."""

from __future__ import annotations

import torch
from torch import Tensor

from .state import Shape, State


def held(shape: Shape, state: State, tokens: int) -> tuple[Tensor, Tensor]:
    """The first so many of the keys and values that each row holds."""
    if not shape.ring:
        return state.keys.narrow(2, shape.pad, tokens), state.values.narrow(2, shape.pad, tokens)
    token = _ring_tokens(shape, state, tokens)
    slot = token.where(token < shape.sinks, shape.sinks + (token - shape.sinks) % (shape.budget - shape.sinks))
    index = slot[:, None, :, None].expand(-1, shape.kv_heads, -1, shape.head_dim)
    return state.keys.gather(2, index), state.values.gather(2, index)


def followed_by(shape: Shape, state: State, longest: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """A copy of each row's tokens and then the new ones, with its length. No row is longer than `longest`."""
    most = min(longest, shape.max_tokens, shape.slots)
    if not most:
        return k, v, None
    starts = state.lengths.clamp(max=most)
    index = (starts[:, None] + torch.arange(k.shape[2], device=k.device))[:, None, :, None].expand(k.shape)
    keys, values = (torch.cat(pair, 2).scatter_(2, index, pair[1]) for pair in zip(held(shape, state, most), (k, v)))
    return keys, values, starts + k.shape[2]


def tokens_read(shape: Shape, state: State) -> Tensor:
    if state.choice is None:
        token = _ring_tokens(shape, state, shape.slots)
        return token.where(token < state.lengths[:, None], -1)[:, None].repeat(1, shape.kv_heads, 1)
    slot = torch.arange(shape.pad, shape.width * shape.page_size, device=state.lengths.device)
    page = state.choice.table[:, slot // shape.page_size].long()
    page = state.pool.holders.flatten()[page] if state.pool else page
    token = page % shape.pages * shape.page_size + slot % shape.page_size - shape.pad
    return token.where(slot < state.choice.ends[:, None], -1).unflatten(0, (shape.batch, shape.kv_heads))


def _ring_tokens(shape: Shape, state: State, count: int) -> Tensor:
    """`[B, count]`: the positions of the first tokens that each row still holds."""
    at = torch.arange(count, device=state.lengths.device)
    return at.where(at < shape.sinks, at + (state.lengths[:, None] - shape.budget).clamp_(min=0))
