"""How a row's tokens divide into pages. `_resident.state` describes the layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._call import page_ranks
from ..sequences import read

RANKS, RANKS_PER_OCTAVE = tl.constexpr(page_ranks.RANKS), tl.constexpr(page_ranks.RANKS_PER_OCTAVE)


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
