"""Which rows a block owns, and which keys they see.

The query heads that share a KV head are packed into the rows of one tile, query-major, so that they share its loads.
A tile reads the sink tokens and then the union of its rows' windows. *Slots* number those keys without the gap between.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .sequences import Batch, Sequence, packed_tile

# The tiles of this many KV heads run interleaved. That is enough to balance causal work, and few enough that their
# keys stay in the L2.
SECTION = tl.constexpr(8)


class Mask(NamedTuple):
    window_left: tl.tensor
    window_right: tl.tensor
    sink_tokens: tl.tensor
    sink_tokens_ahead: tl.tensor  # This many are visible even when they are right of the window.
    chunk: tl.tensor  # Unless this is None, a query sees only its own chunk of so many keys. It rules out sink tokens.


class Interval(NamedTuple):
    """The positions from `start` to before `stop`."""

    start: tl.tensor
    stop: tl.tensor


class Rows(NamedTuple):
    """A tile's rows. Each is one query of one head."""

    number: tl.tensor  # Its number among the rows of the sequence and KV head.
    outer: tl.tensor  # The index along q's batch dim.
    head: tl.tensor
    token: tl.tensor
    live: tl.tensor  # False for the rows that only pad the tile.


class KeyRange(NamedTuple):
    """The keys that a tile of rows sees, as slots."""

    gap: tl.tensor  # Past the sink tokens, a slot's key is `slot + gap`.
    unwanted: tl.tensor  # This many first slots are only there to align the tiles with the pages.
    slots: tl.tensor  # No row sees a slot from here on.
    all_start: tl.tensor  # Every row sees the slots from here to before `all_stop`.
    all_stop: tl.tensor


@triton.jit
def interleave(item: tl.tensor, streams: tl.tensor, tiles: tl.tensor, section: tl.tensor) -> tl.tuple:
    """Return a work item's stream and tile. Items run through `section` streams at a time, tile by tile.

    A *stream* is one head of one sequence, or of a whole packed batch.
    """
    first = item // tiles // section * section
    width = tl.minimum(streams - first, section)
    within = item - first * tiles
    return first + within % width, within // width


@triton.jit
def tile_at(
    item: tl.tensor,
    starts: tl.tensor,
    size: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    section: tl.tensor,
    PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
    LATE_FIRST: tl.constexpr,
) -> tl.tuple:
    """Return a work item's batch row, head and tile. `starts` is None unless the batch is packed.

    A tile has `BLOCK` rows, and a token `PER_TOKEN`. The longest items go first: under a causal mask, those are the
    late tiles of queries (`LATE_FIRST`), and the early tiles of keys.
    """
    if starts is not None:
        tiles = tokens * PER_TOKEN // BLOCK + size
        head, tile = interleave(item, heads, tiles, section)
        if LATE_FIRST:
            tile = tiles - 1 - tile
        row, tile = packed_tile(starts, size, tokens, tile, PER_TOKEN, BLOCK)
    else:
        tiles = tl.cdiv(tokens * PER_TOKEN, BLOCK)
        stream, tile = interleave(item, size * heads, tiles, section)
        row = stream // heads
        head = stream % heads
        if LATE_FIRST:
            tile = tiles - 1 - tile
    return row, head, tile


@triton.jit
def locate(item: tl.tensor, batch: Batch, kv_heads: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return a work item's batch row, KV head and tile, for tiles that pack a KV head's group."""
    if V.one_tile and batch.cu_seqlens_q is None:
        return item // kv_heads, item % kv_heads, item * 0
    else:
        return tile_at(
            item,
            starts=batch.cu_seqlens_q,
            size=batch.size,
            tokens=batch.tokens,
            heads=kv_heads,
            section=SECTION,
            PER_TOKEN=V.group,
            BLOCK=V.block_m,
            LATE_FIRST=True,
        )


@triton.jit
def rows_of(
    sequence: Sequence, kv_head: tl.tensor, first: tl.tensor, stop: tl.tensor, COUNT: tl.constexpr, V: tl.constexpr
) -> Rows:
    """Return `COUNT` rows from number `first` on. Those before `stop` are live."""
    return rows_numbered(sequence, kv_head, first + tl.arange(0, COUNT), stop, V)


@triton.jit
def rows_numbered(sequence: Sequence, kv_head: tl.tensor, number: tl.tensor, stop: tl.tensor, V: tl.constexpr) -> Rows:
    token = sequence.first_query + number // V.group
    head = kv_head * V.group + number % V.group
    return Rows(number=number, outer=sequence.outer, head=head, token=token, live=number < stop)


@triton.jit
def visible_keys(sequence: Sequence, query: tl.tensor, mask: Mask) -> Interval:
    """Return the keys that a query sees. It also sees the sink tokens that come before the interval's `stop`."""
    position = sequence.origin + query
    start = tl.maximum(position - mask.window_left, 0)
    stop = tl.minimum(tl.maximum(position + mask.window_right + 1, mask.sink_tokens_ahead), sequence.length)
    if mask.chunk is not None:
        chunk_start = tl.maximum(position, 0) // mask.chunk * mask.chunk
        start = tl.maximum(start, chunk_start)
        stop = tl.minimum(stop, tl.where(position < 0, 0, chunk_start + mask.chunk))
    return Interval(start, stop)


@triton.jit
def seeing_queries(sequence: Sequence, key: tl.tensor, mask: Mask) -> Interval:
    """Return the queries that see a key. If none does, the interval is reversed, so that a union ignores it."""
    start = tl.where(key < mask.sink_tokens_ahead, 0, tl.maximum(key - sequence.origin - mask.window_right, 0))
    stop = tl.minimum(key - sequence.origin + mask.window_left + 1, sequence.queries)
    stop = tl.where(key < mask.sink_tokens, sequence.queries, stop)
    if mask.chunk is not None:
        chunk_start = key // mask.chunk * mask.chunk - sequence.origin
        start = tl.maximum(start, chunk_start)
        stop = tl.minimum(stop, chunk_start + mask.chunk)
    seen = (key < sequence.length) & (start < stop)
    return Interval(tl.where(seen, start, sequence.queries), tl.where(seen, stop, 0))


@triton.jit
def key_range_of(sequence: Sequence, first: tl.tensor, stop: tl.tensor, mask: Mask, V: tl.constexpr) -> KeyRange:
    """Return the keys that the rows from `first` to before `stop` see."""
    earliest = visible_keys(sequence, first // V.group, mask)
    latest = visible_keys(sequence, (stop - 1) // V.group, mask)
    gap = tl.maximum(earliest.start - mask.sink_tokens, 0)
    slots = tl.maximum(latest.stop - gap, 0)
    unwanted = gap * 0
    if V.page_size:
        unwanted = (sequence.first_key + gap) % V.edge_n
        gap -= unwanted
        slots = tl.where(slots > 0, slots + unwanted, 0)
    return KeyRange(gap=gap, unwanted=unwanted, slots=slots, all_start=latest.start - gap, all_stop=earliest.stop - gap)


@triton.jit
def key_at(slot: tl.tensor, key_range: KeyRange, mask: Mask, V: tl.constexpr) -> tl.tensor:
    """Return the position of a slot's key in its sequence."""
    key = slot + key_range.gap
    if V.has_sink_tokens:
        key = tl.where(slot < mask.sink_tokens, slot, key)
    return key


@triton.jit
def whole_tiles(start: tl.tensor, stop: tl.tensor, EDGE: tl.constexpr, WHOLE: tl.constexpr) -> tl.tuple:
    """Return how many edge tiles it takes to reach `start`, and how many whole tiles then fit before `stop`."""
    before = tl.cdiv(tl.maximum(start, 0), EDGE)
    return before, tl.maximum(stop - before * EDGE, 0) // WHOLE
