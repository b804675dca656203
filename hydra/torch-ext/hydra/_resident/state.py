"""What a cache holds, and where. A *KV row* is one KV head of one batch row.

A ring keeps token `t` in slot `t` until it is full, and then overwrites the oldest token after the sink tokens.
Otherwise token `t` lies in slot `leftpad + t`, so that the sink tokens end where a page does. The index starts there.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._common.integers import ceil_div
from .pinned import pinned

NO_LIMIT = 2**62
# This many tokens share each channel's range in the index, unless a page is longer.
INDEX_BLOCK = 64
# With offload, the GPU has room for this many budgets, so that a page survives some steps that do not choose it.
POOL_BUDGETS = 2


class Shape(NamedTuple):
    """The checked sizes that a cache was made with, and the sizes that follow from them."""

    batch: int
    kv_heads: int
    head_dim: int
    max_tokens: int
    budget: int
    sink_tokens: int
    recent_tokens: int
    page_size: int

    @property
    def ring(self) -> bool:
        """Whether the budget has no room for an older page. What room it has goes to more recent tokens."""
        return self.budget - self.sink_tokens - self.recent_tokens < self.page_size

    @property
    def window(self) -> int:
        """The number of last tokens that a ring keeps."""
        return self.budget - self.sink_tokens

    @property
    def kv_rows(self) -> int:
        return self.batch * self.kv_heads

    @property
    def leftpad(self) -> int:
        return 0 if self.ring else -self.sink_tokens % self.page_size

    @property
    def pages(self) -> int:
        return ceil_div(self.leftpad + self.max_tokens, self.page_size)

    @property
    def slots(self) -> int:
        return min(self.budget, self.max_tokens) if self.ring else self.pages * self.page_size

    @property
    def table_width(self) -> int:
        """The most pages of a KV row that one call attends to."""
        return min(ceil_div(self.leftpad + self.budget, self.page_size), self.pages)

    @property
    def frames(self) -> int:
        """The number of pages of a KV row that the GPU holds, with offload."""
        return min(POOL_BUDGETS * self.table_width, self.pages)

    @property
    def block(self) -> int:
        """The number of tokens in a block of the index."""
        return INDEX_BLOCK if self.ring else max(INDEX_BLOCK, self.page_size)

    @property
    def blocks(self) -> int:
        return 0 if self.ring else max(ceil_div(self.max_tokens - self.sink_tokens, self.block), 1)


class KeyIndex(NamedTuple):
    """The keys after the sink tokens in 2 bits each, for whole pages only. A key is about `base + code * step`."""

    codes: Tensor  # uint8 `[kv_rows, tokens / 4, D]`. A byte holds four tokens, the first in its lowest bits.
    levels: Tensor  # bf16 `[kv_rows, blocks, 2, D]`. It holds each channel's base and step.


class Choice(NamedTuple):
    """The chosen pages, as the arguments of a paged attention whose batch is the KV rows."""

    block_table: Tensor  # `[kv_rows, table_width]`. It lists the sink pages, the chosen ones, and the recent ones.
    kv_lengths: Tensor
    cache_leftpad: Tensor | None


class Pool(NamedTuple):
    """Copies of some pages on the GPU, each in a *frame*. Appending writes to them too, so they are never stale."""

    keys: Tensor  # `[kv_rows, frames * page_size, D]`
    values: Tensor
    page_frames: Tensor  # `[kv_rows, pages]`. It holds each page's frame, or -1.
    frame_pages: Tensor  # `[kv_rows, frames]`. It holds each frame's page, or -1.
    hands: Tensor  # `[kv_rows]`. It holds the frame to replace next.
    fetched: Tensor  # `[kv_rows]`. It counts the pages that the last call fetched.


class State(NamedTuple):
    """All of a cache's tensors. Only a ring has `evicted`, and only other caches have an index and a choice."""

    lengths: Tensor
    overflowed: Tensor  # `[batch, kv_heads]`. It is the same for all heads of a row.
    keys: Tensor  # `[batch, kv_heads, slots, D]`
    values: Tensor
    key_index: KeyIndex | None = None
    choice: Choice | None = None
    pool: Pool | None = None
    evicted: Tensor | None = None  # `[batch, kv_heads, 2, D]`. It holds the key and value that a token last replaced.


def allocate(shape: Shape, dtype: torch.dtype, device: torch.device, offload: bool) -> State:
    def vectors(*size: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty((*size, shape.head_dim), dtype=dtype, device=device)

    def full(*size: int, value: int = 0, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.full(size, value, dtype=dtype, device=device)

    kv_rows = shape.kv_rows
    offload = offload and kv_rows > 0 and not shape.ring
    lengths = full(shape.batch, dtype=torch.int64)
    overflowed = full(shape.batch, shape.kv_heads, dtype=torch.bool)
    size = (2, shape.batch, shape.kv_heads, shape.slots)
    keys, values = pinned((*size, shape.head_dim), dtype, device) if offload else vectors(*size)
    state = State(lengths=lengths, overflowed=overflowed, keys=keys, values=values)
    if shape.ring:
        return state._replace(evicted=vectors(shape.batch, shape.kv_heads, 2))

    key_index = KeyIndex(
        codes=vectors(kv_rows, shape.blocks * shape.block // 4, dtype=torch.uint8),
        levels=vectors(kv_rows, shape.blocks, 2, dtype=torch.bfloat16),
    )
    choice = Choice(
        block_table=full(kv_rows, shape.table_width),
        kv_lengths=full(kv_rows),
        cache_leftpad=full(kv_rows, value=shape.leftpad) if shape.leftpad else None,
    )
    if not offload:
        return state._replace(key_index=key_index, choice=choice)

    copies = vectors(2, kv_rows, shape.frames * shape.page_size)
    pool = Pool(
        keys=copies[0],
        values=copies[1],
        page_frames=full(kv_rows, shape.pages, value=-1),
        frame_pages=full(kv_rows, shape.frames, value=-1),
        hands=full(kv_rows),
        fetched=full(kv_rows),
    )
    return state._replace(key_index=key_index, choice=choice, pool=pool)
