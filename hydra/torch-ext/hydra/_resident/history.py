"""A cache's tokens in order, for whatever needs more than one query's budget. It is PyTorch, with no host read."""

from __future__ import annotations

import torch
from torch import Tensor

from .state import Shape, State


def held(shape: Shape, state: State, tokens: int) -> tuple[Tensor, Tensor]:
    """Return the first `tokens` keys and values that each row holds, in the order of their positions."""
    if not shape.ring:
        return state.keys.narrow(2, shape.leftpad, tokens), state.values.narrow(2, shape.leftpad, tokens)
    slot = ring_slots(shape, _ring_positions(shape, state, tokens))
    index = slot[:, None, :, None].expand(-1, shape.kv_heads, -1, shape.head_dim)
    return state.keys.gather(2, index), state.values.gather(2, index)


def followed_by(shape: Shape, state: State, longest: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return keys and values with each row's tokens and then the new ones, and their lengths.

    No row of the cache may be longer than `longest`. If that is 0, nothing is copied and the lengths are None.
    """
    most = min(longest, shape.max_tokens, shape.slots)
    if not most:
        return k, v, None
    starts = state.lengths.clamp(max=most)
    new_positions = starts[:, None] + torch.arange(k.shape[2], device=k.device)
    index = new_positions[:, None, :, None].expand(k.shape)
    old_k, old_v = held(shape, state, most)
    # The concatenation makes room, and the scatter moves the new tokens to the end of each row's own.
    keys = torch.cat([old_k, k], 2).scatter_(2, index, k)
    values = torch.cat([old_v, v], 2).scatter_(2, index, v)
    return keys, values, starts + k.shape[2]


def tokens_read(shape: Shape, state: State) -> Tensor:
    if state.choice is None:
        token = _ring_positions(shape, state, shape.slots)
        return token.where(token < state.lengths[:, None], -1)[:, None].repeat(1, shape.kv_heads, 1)
    slot = torch.arange(shape.leftpad, shape.table_width * shape.page_size, device=state.lengths.device)
    page = state.choice.block_table[:, slot // shape.page_size].long()
    if state.pool:  # The table lists frames then.
        page = state.pool.frame_pages.flatten()[page]
    token = page % shape.pages * shape.page_size + slot % shape.page_size - shape.leftpad
    return token.where(slot < state.choice.kv_lengths[:, None], -1).unflatten(0, (shape.batch, shape.kv_heads))


def ring_slots(shape: Shape, token: Tensor) -> Tensor:
    """Return the slots in which a ring keeps the tokens at these positions."""
    return token.where(token < shape.sink_tokens, shape.sink_tokens + (token - shape.sink_tokens) % shape.window)


def _ring_positions(shape: Shape, state: State, count: int) -> Tensor:
    """Return the positions of the first `count` tokens that each row of a ring still holds, as `[B, count]`."""
    at = torch.arange(count, device=state.lengths.device)
    forgotten = (state.lengths[:, None] - shape.budget).clamp_(min=0)
    return at.where(at < shape.sink_tokens, at + forgotten)
