"""What a cache holds, and where. A *stream* is one KV head of one row.

A ring keeps token `t` in slot `t` until it is full, and then overwrites the oldest token after the sinks. Otherwise
token `t` lies in slot `pad + t`, so that the sinks end where a page does. Pages and blocks of the index start there.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._common.integers import ceil_div
from .pinned import pinned

NO_LIMIT = 2**62
# Tokens that share each channel's range in the index, unless a page is longer.
INDEX_BLOCK = 64
# With offload, the GPU has room for this many budgets, so that a page survives some steps that do not choose it.
POOL_BUDGETS = 2


class Shape(NamedTuple):
    batch: int
    kv_heads: int
    head_dim: int
    max_tokens: int
    budget: int
    sinks: int
    recent: int
    page_size: int

    @property
    def ring(self) -> bool:
        """Whether the budget has no room for an older page. What room it has goes to more recent tokens."""
        return self.budget - self.sinks - self.recent < self.page_size

    @property
    def streams(self) -> int:
        return self.batch * self.kv_heads

    @property
    def pad(self) -> int:
        return 0 if self.ring else -self.sinks % self.page_size

    @property
    def pages(self) -> int:
        return ceil_div(self.pad + self.max_tokens, self.page_size)

    @property
    def slots(self) -> int:
        return min(self.budget, self.max_tokens) if self.ring else self.pages * self.page_size

    @property
    def width(self) -> int:
        """The most pages that one call attends to."""
        return min(ceil_div(self.pad + self.budget, self.page_size), self.pages)

    @property
    def frames(self) -> int:
        """The pages of a stream that the GPU holds, with offload."""
        return min(POOL_BUDGETS * self.width, self.pages)

    @property
    def block(self) -> int:
        return INDEX_BLOCK if self.ring else max(INDEX_BLOCK, self.page_size)

    @property
    def blocks(self) -> int:
        return 0 if self.ring else max(ceil_div(self.max_tokens - self.sinks, self.block), 1)


class Index(NamedTuple):
    """The keys after the sinks, in 2 bits each: a key is about `base + code * step`. Only whole pages are in it."""

    codes: Tensor  # uint8 [streams, tokens / 4, D]: four tokens in a byte, the first in its lowest bits
    levels: Tensor  # bf16 [streams, blocks, 2, D]: each channel's base and step


class Choice(NamedTuple):
    """The arguments of the paged attention, for which each stream is a row."""

    table: Tensor  # [streams, width]: the pages of the sinks, the chosen ones in order, and the recent ones
    ends: Tensor
    leftpad: Tensor | None


class Pool(NamedTuple):
    """Copies of some pages on the GPU. Appending writes to them too, so they are never stale."""

    keys: Tensor  # [streams, frames * page_size, D]
    values: Tensor
    frames: Tensor  # [streams, pages]: where a page is, or -1
    holders: Tensor  # [streams, frames]: the reverse
    hands: Tensor  # [streams]: the frame to replace next
    fetched: Tensor  # [streams]: the pages that the last call fetched


class State(NamedTuple):
    lengths: Tensor
    overflowed: Tensor  # [batch, kv_heads], alike for a row's heads
    keys: Tensor  # [batch, kv_heads, slots, D]
    values: Tensor
    sketch: Index | None
    choice: Choice | None
    pool: Pool | None
    evicted: Tensor | None = None  # [batch, kv_heads, 2, D]: the key and value that a ring's last token replaced


def allocate(shape: Shape, dtype: torch.dtype, device: torch.device, offload: bool) -> State:
    def empty(*size: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty((*size, shape.head_dim), dtype=dtype, device=device)

    def full(*size: int, value: int = 0, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.full(size, value, dtype=dtype, device=device)

    streams, size = shape.streams, (2, shape.batch, shape.kv_heads, shape.slots)
    counts = full(shape.batch, dtype=torch.int64), full(shape.batch, shape.kv_heads, dtype=torch.bool)
    offload = offload and streams > 0 and not shape.ring
    keys, values = pinned((*size, shape.head_dim), dtype, device) if offload else empty(*size)
    if shape.ring:
        return State(*counts, keys, values, None, None, None, empty(shape.batch, shape.kv_heads, 2))
    codes = empty(streams, shape.blocks * shape.block // 4, dtype=torch.uint8)
    index = Index(codes, empty(streams, shape.blocks, 2, dtype=torch.bfloat16))
    choice = Choice(full(streams, shape.width), full(streams), full(streams, value=shape.pad) if shape.pad else None)
    if not offload:
        return State(*counts, keys, values, index, choice, None)
    maps = full(streams, shape.pages, value=-1), full(streams, shape.frames, value=-1)
    copies = empty(2, streams, shape.frames * shape.page_size)
    return State(*counts, keys, values, index, choice, Pool(copies[0], copies[1], *maps, full(streams), full(streams)))
