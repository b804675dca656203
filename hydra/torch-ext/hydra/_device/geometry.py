"""Which rows a block owns, and which keys they see.

The query heads that share a KV head are packed into the rows of one tile, query-major, so that they share its loads.
A tile reads the pinned keys and then its joint window. *Slots* number those keys with the gap between them closed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .sequences import Batch, Sequence, packed_tile

# KV heads whose tiles run interleaved: enough to balance causal work, few enough to share their keys through the L2.
SECTION = tl.constexpr(8)


class Mask(NamedTuple):
    window_left: tl.tensor
    window_right: tl.tensor
    sink_tokens: tl.tensor
    sink_tokens_ahead: tl.tensor  # the pinned keys that are seen even from before them


class Rows(NamedTuple):
    number: tl.tensor  # within the sequence and KV head
    outer: tl.tensor
    head: tl.tensor
    token: tl.tensor
    live: tl.tensor


class Reach(NamedTuple):
    """The slots that any row of a tile sees, and those that all do."""

    gap: tl.tensor
    unwanted: tl.tensor  # first slots, which are only there to align a tile of pages
    slots: tl.tensor
    all_start: tl.tensor
    all_stop: tl.tensor


@triton.jit
def interleave(item: tl.tensor, streams: tl.tensor, tiles: tl.tensor, section: tl.tensor) -> tl.tuple:
    """The stream and the tile of a work item."""
    first = item // tiles // section * section
    width = tl.minimum(streams - first, section)
    within = item - first * tiles
    return first + within % width, within // width


@triton.jit
def tile_at(
    item: tl.tensor, starts: tl.tensor, size: tl.tensor, tokens: tl.tensor, heads: tl.tensor, section: tl.tensor,
    PER_TOKEN: tl.constexpr, BLOCK: tl.constexpr, LATE_FIRST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The batch row, head and tile of a work item. The longest go first: late tiles of queries, early ones of keys."""
    if starts is not None:
        tiles = tokens * PER_TOKEN // BLOCK + size
        head, tile = interleave(item, heads, tiles, section)
        row, tile = packed_tile(starts, size, tokens, tiles - 1 - tile if LATE_FIRST else tile, PER_TOKEN, BLOCK)
    else:
        tiles = tl.cdiv(tokens * PER_TOKEN, BLOCK)
        stream, tile = interleave(item, size * heads, tiles, section)
        row, head, tile = stream // heads, stream % heads, tiles - 1 - tile if LATE_FIRST else tile
    return row, head, tile


@triton.jit
def locate(item: tl.tensor, batch: Batch, kv_heads: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """`tile_at` for tiles that pack a KV head's group."""
    if V.one_tile and batch.cu_seqlens_q is None:
        return item // kv_heads, item % kv_heads, item * 0
    else:
        return tile_at(item, batch.cu_seqlens_q, batch.size, batch.tokens, kv_heads, SECTION, V.group, V.block_m, True)


@triton.jit
def rows_of(
    sequence: Sequence, kv_head: tl.tensor, first: tl.tensor, stop: tl.tensor, COUNT: tl.constexpr, V: tl.constexpr
) -> Rows:
    number = first + tl.arange(0, COUNT)
    token = sequence.first_query + number // V.group
    return Rows(number, sequence.outer, kv_head * V.group + number % V.group, token, number < stop)


@triton.jit
def query_sight(sequence: Sequence, query: tl.tensor, mask: Mask) -> tl.tuple:
    """A query sees the keys below `stop` that are pinned or at least `start`."""
    position = sequence.origin + query
    start = tl.maximum(position - mask.window_left, 0)
    stop = tl.minimum(tl.maximum(position + mask.window_right + 1, mask.sink_tokens_ahead), sequence.length)
    return start, stop


@triton.jit
def key_sight(sequence: Sequence, key: tl.tensor, mask: Mask) -> tl.tuple:
    """The queries from `start` to before `stop` see a key."""
    start = tl.where(key < mask.sink_tokens_ahead, 0, tl.maximum(key - sequence.origin - mask.window_right, 0))
    stop = tl.minimum(key - sequence.origin + mask.window_left + 1, sequence.queries)
    stop = tl.where(key < mask.sink_tokens, sequence.queries, stop)
    seen = (key < sequence.length) & (start < stop)
    return tl.where(seen, start, sequence.queries), tl.where(seen, stop, 0)


@triton.jit
def reach_of(sequence: Sequence, first: tl.tensor, stop: tl.tensor, mask: Mask, V: tl.constexpr) -> Reach:
    """Of the rows from `first` to before `stop`."""
    any_start, all_stop = query_sight(sequence, first // V.group, mask)
    all_start, any_stop = query_sight(sequence, (stop - 1) // V.group, mask)
    gap = tl.maximum(any_start - mask.sink_tokens, 0)
    slots, unwanted = tl.maximum(any_stop - gap, 0), gap * 0
    if V.page_size:
        unwanted = (sequence.first_key + gap) % V.edge_n
        gap, slots = gap - unwanted, tl.where(slots > 0, slots + unwanted, 0)
    return Reach(gap, unwanted, slots, all_start - gap, all_stop - gap)


@triton.jit
def key_at(slot: tl.tensor, reach: Reach, mask: Mask, V: tl.constexpr) -> tl.tensor:
    key = slot + reach.gap
    if V.has_sink_tokens:
        key = tl.where(slot < mask.sink_tokens, slot, key)
    return key


@triton.jit
def whole_tiles(start: tl.tensor, stop: tl.tensor, EDGE: tl.constexpr, WHOLE: tl.constexpr) -> tl.tuple:
    """How many edge tiles come before `start`, and how many whole tiles then fit before `stop`."""
    before = tl.cdiv(tl.maximum(start, 0), EDGE)
    return before, tl.maximum(stop - before * EDGE, 0) // WHOLE
