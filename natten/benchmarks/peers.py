"""What users could run in place of the fused kernels. All read `[B, *grid, H, D]` through views."""

import math
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
Sizes = tuple[int, ...]

FULL_SDPA, FLEX, UNFUSED = "full SDPA", "FlexAttention", "unfused ops"
BLOCK = 128  # FlexAttention's default


def heads_last(attention: Attention) -> Attention:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = attention(*(x.flatten(1, -3).transpose(1, 2) for x in (q, k, v)))
        return out.transpose(1, 2).unflatten(1, q.shape[1:-2])

    return run


def two_ops(kernel: ModuleType, window: Sizes, dilation: Sizes) -> Attention:
    """natten's unfused ops with a softmax between them, as NAF calls them."""
    qk, av = (getattr(kernel.functional, f"na{len(window)}d_{name}") for name in ("qk", "av"))

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = qk(q.movedim(-2, 1), k.movedim(-2, 1), window, dilation) * q.shape[-1] ** -0.5
        return av(scores.softmax(-1), v.movedim(-2, 1), window, dilation).movedim(1, -2)

    return run


def flex(grid: Sizes, window: Sizes, stride: Sizes, dilation: Sizes, device: torch.device) -> Attention:
    """Compiled FlexAttention over the tokens in row-major order, with a block mask that is made once."""

    def sees(batch: object, head: object, query: Tensor, key: Tensor) -> Tensor:
        seen: Any = True
        for axis, (length, size, step, gap) in enumerate(zip(grid, window, stride, dilation, strict=True)):
            own, other = (x // math.prod(grid[axis + 1 :]) % length for x in (query, key))
            members = (length - own % gap + gap - 1) // gap
            start = torch.minimum(own // gap // step * step + step // 2 - size // 2, members - size).clamp(min=0)
            seen = (other // gap >= start) & (other // gap < start + size) & seen
            if gap > 1:
                seen = seen & (own % gap == other % gap)  # Inductor cannot lower `&=` here.
        return seen

    # Every workload is a new shape, and past this limit Dynamo would give up.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    mask = cache(lambda: _block_mask(sees, math.prod(grid), device))
    return heads_last(lambda q, k, v: compiled(q, k, v, block_mask=mask()))


def _block_mask(sees: Callable[..., Tensor], tokens: int, device: torch.device) -> BlockMask:
    """A few rows of blocks at a time, since `create_block_mask` would hold every pair of tokens at once."""
    index, padding = torch.arange(tokens, device=device, dtype=torch.int32), -tokens % BLOCK
    rows = []
    for queries in index.split(16 * BLOCK):
        seen = pad(sees(None, None, queries[:, None], index), (0, padding, 0, -len(queries) % BLOCK))
        rows.append(seen.view(-1, BLOCK, (tokens + padding) // BLOCK, BLOCK).sum((1, 3), dtype=torch.int32))
    pairs = torch.cat(rows)[None, None]

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return chosen.sum(-1, dtype=torch.int32), chosen.int().argsort(dim=-1, descending=True, stable=True).int()

    cut, whole = listed((pairs > 0) & (pairs < BLOCK**2)), listed(pairs == BLOCK**2)
    return BlockMask.from_kv_blocks(*cut, *whole, mask_mod=sees, seq_lengths=(tokens, tokens))
