"""How a row's tokens divide into pages. `_resident.state` describes the layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._call import page_ranks
from ..sequences import read

RANKS = tl.constexpr(page_ranks.RANKS)
RANKS_PER_OCTAVE = tl.constexpr(page_ranks.RANKS_PER_OCTAVE)


class Budget(NamedTuple):
    """A query reads at most `tokens` keys, which include the sink tokens and the recent ones."""

    tokens: tl.tensor
    sink_tokens: tl.tensor
    recent_tokens: tl.tensor
    max_tokens: tl.tensor


@triton.jit
def assert_page_layout(V: tl.constexpr) -> None:
    tl.static_assert((V.page_size & (V.page_size - 1)) == 0, "a page's size must be a power of two")
    tl.static_assert(V.page_size >= 4, "a page must fill whole bytes of the index, which hold four tokens each")
    tl.static_assert(V.block % V.page_size == 0, "a block of the index must hold whole pages")


@triton.jit
def count_pages(lengths: tl.tensor, row: tl.tensor, budget: Budget, V: tl.constexpr) -> tl.tuple:
    """Return a row's length, its number of older pages, and how many of those must be dropped to meet the budget.

    The older pages are the whole pages between the sink tokens and the recent ones.
    """
    assert_page_layout(V)
    length = read(lengths + row, 0, budget.max_tokens)
    older = tl.maximum(length - budget.sink_tokens - budget.recent_tokens, 0) // V.page_size
    dropped = tl.cdiv(tl.maximum(length - budget.tokens, 0), V.page_size)
    return length, older, dropped
