"""Which rows a block owns, and which keys they see.

The query heads that share a KV head are packed into the rows of one tile, query-major, so that they share its loads.
A tile reads the pinned keys and then its joint window. *Slots* number those keys with the gap between them closed.
"""

import triton
import triton.language as tl

# KV heads whose tiles run interleaved: enough to balance causal work, few enough to share their keys through the L2.
SECTION = tl.constexpr(8)


@triton.jit
def locate(item: tl.tensor, sequences: tl.tensor, tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The (batch row, KV head) pair and the row tile of a work item. Late tiles see the most keys, so they go first."""
    first = item // tiles // SECTION * SECTION
    width = tl.minimum(sequences - first, SECTION)
    within = item - first * tiles
    return first + within % width, tiles - 1 - within // width


@triton.jit
def key_bounds(
    position: tl.tensor, length: tl.tensor, behind: tl.tensor, ahead: tl.tensor, pinned_ahead: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A query sees the keys below `stop` that are pinned or at least `start`."""
    start = tl.maximum(position - behind, 0)
    stop = tl.minimum(tl.maximum(position + ahead + 1, pinned_ahead), length)
    return start, stop


@triton.jit
def key_at(slot: tl.tensor, gap: tl.tensor, pinned: tl.tensor, V: tl.constexpr) -> tl.tensor:
    key = slot + gap
    if V.pinned:
        key = tl.where(slot < pinned, slot, key)
    return key


@triton.jit
def whole_tiles(start: tl.tensor, stop: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """How many edge tiles come before `start`, and how many whole tiles then fit before `stop`."""
    before = tl.cdiv(tl.maximum(start, 0), V.edge_n)
    return before, tl.maximum(stop - before * V.edge_n, 0) // V.block_n
