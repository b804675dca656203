"""The cache's tensors as the kernels see them. `_resident.state` describes the layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..sequences import read


class Budget(NamedTuple):
    tokens: tl.tensor
    sinks: tl.tensor
    recent: tl.tensor
    max_tokens: tl.tensor


@triton.jit
def census(lengths: tl.tensor, row: tl.tensor, budget: Budget, V: tl.constexpr) -> tl.tuple:
    """A row's length, its whole pages between the sinks and the recent tokens, and how many of those must go."""
    length = read(lengths + row, 0, budget.max_tokens)
    older = tl.maximum(length - budget.sinks - budget.recent, 0) // V.page_size
    return length, older, tl.cdiv(tl.maximum(length - budget.tokens, 0), V.page_size)


@triton.jit
def cells(base: tl.tensor, row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Pointers to rows of a contiguous tensor whose last dim is the head dim."""
    return base + row.to(tl.int64)[:, None] * V.head_dim + tl.arange(0, V.block_d)
