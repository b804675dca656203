"""Where a batch's sequences lie, and how long they are.

Every number that is read from the device is clamped or checked here, so that none can lead outside a tensor.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Batch(NamedTuple):
    """The sizes of a call, and its index tensors. A tensor that the call lacks is None."""

    size: tl.tensor
    tokens: tl.tensor  # The length of q's token dim.
    keys: tl.tensor  # The length of k's, or the tokens in a row of the block table.
    cache_batch: tl.tensor  # The rows that `cache_batch_idx` may name.
    num_pages: tl.tensor
    appended: tl.tensor  # The tokens that this call adds to each sequence.
    kv_lengths: tl.tensor
    lengths_stride: tl.tensor
    block_table: tl.tensor
    table_stride: tl.tensor
    cache_batch_idx: tl.tensor
    cache_leftpad: tl.tensor
    cu_seqlens_q: tl.tensor
    cu_seqlens_k: tl.tensor


class Sequence(NamedTuple):
    """Where one sequence's queries and keys lie in their tensors."""

    row: tl.tensor  # Its row of the batch.
    outer: tl.tensor  # Its index along q's batch dim, which is 0 for a packed q.
    first_query: tl.tensor
    queries: tl.tensor
    cache_row: tl.tensor  # Its row of k, or of the block table.
    first_key: tl.tensor
    length: tl.tensor  # The number of keys.
    origin: tl.tensor  # The first query's position among the keys. It is past their end if the length is too long.


class Lost(NamedTuple):
    """`[batch, tokens]` flags, or None: the queries that would see a token for which the cache had no room."""

    flags: tl.tensor
    stride_batch: tl.tensor
    stride_token: tl.tensor


@triton.jit
def nan_if_lost(lost: Lost, row: tl.tensor, query: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Return NaN for a lost query, and otherwise 0. Added to its `row_sum`, that reaches the output and the lse."""
    flag = tl.load(lost.flags + row.to(tl.int64) * lost.stride_batch + query.to(tl.int64) * lost.stride_token, live, 0)
    return tl.where(flag != 0, float("nan"), 0.0)


@triton.jit
def read(pointer: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Load an integer of any width, and clamp it to an int32 from `low` to `high`."""
    return tl.minimum(tl.maximum(tl.load(pointer).to(tl.int64), low), high).to(tl.int32)


@triton.jit
def cached_keys(batch: Batch, row: tl.tensor) -> tl.tensor:
    """Return a row's length before this call's new keys, with its left padding. A bad one is -1 or `keys + 1`."""
    return read(batch.kv_lengths + row.to(tl.int64) * batch.lengths_stride, -1, batch.keys + 1)


@triton.jit
def sequence_at(batch: Batch, row: tl.tensor, V: tl.constexpr) -> Sequence:
    """Return the sequence of a batch row. `row` may be a vector."""
    zero = row * 0
    outer = row
    first_query = zero
    queries = zero + batch.tokens
    cache_row = row
    first_key = zero
    end = zero + batch.keys
    overlong = zero != 0
    if batch.cu_seqlens_q is not None:
        outer = zero
        first_query = read(batch.cu_seqlens_q + row, 0, batch.tokens)
        queries = read(batch.cu_seqlens_q + row + 1, first_query, batch.tokens) - first_query
    if batch.cu_seqlens_k is not None:
        if V.page_size:  # The keys lie in pages, so their starts only give their number.
            end = read(batch.cu_seqlens_k + row + 1, 0, 2**31 - 1) - read(batch.cu_seqlens_k + row, 0, 2**31 - 1)
            overlong = end > batch.keys
            end = tl.minimum(end, batch.keys)
        else:
            cache_row = zero
            first_key = read(batch.cu_seqlens_k + row, 0, batch.keys)
            end = read(batch.cu_seqlens_k + row + 1, first_key, batch.keys)
    if batch.kv_lengths is not None:
        cached = tl.maximum(cached_keys(batch, row), 0)
        if batch.cu_seqlens_k is not None and V.page_size == 0:  # A sequence may leave the end of its span unused.
            overlong = first_key + cached > end
            end = tl.minimum(first_key + cached, end)
        else:
            overlong = cached > batch.keys
            end = tl.minimum(cached, batch.keys) + batch.appended  # New tokens that find no room keep their positions.
    if batch.cache_leftpad is not None:
        first_key = read(batch.cache_leftpad + row, 0, batch.keys)
    length = end - first_key
    if V.indirect:
        length = tl.maximum(tl.minimum(end, batch.keys) - first_key, 0)
    origin = end - first_key - queries
    if V.indirect and V.tokens_first:  # `hydra`, which is heads first, promises to clamp its lengths instead.
        origin = tl.where(overlong, length + 1, origin)
    if batch.cache_batch_idx is not None:
        cache_row = read(batch.cache_batch_idx + row, -1, batch.cache_batch)
        has_row = (cache_row >= 0) & (cache_row < batch.cache_batch)
        length = tl.where(has_row, length, 0)
        origin = tl.where(has_row, origin, -queries)  # Padding has no keys, whatever its length says.
    return Sequence(
        row=row,
        outer=outer,
        first_query=first_query,
        queries=queries,
        cache_row=cache_row,
        first_key=first_key,
        length=length,
        origin=origin,
    )


@triton.jit
def spoil_if_overlong(row_sum: tl.tensor, sequence: Sequence, V: tl.constexpr) -> tl.tensor:
    """Make the sums NaN if the sequence claims more keys than it has room for. `sequence_at` marks it by its origin."""
    if V.indirect and V.tokens_first:
        row_sum += tl.where(sequence.origin > sequence.length, float("nan"), 0.0)
    return row_sum


@triton.jit
def part_of(whole: Sequence, skipped: tl.tensor, queries: tl.tensor) -> Sequence:
    """Return so many of a sequence's queries, after the `skipped` ones, as a sequence of their own."""
    return Sequence(
        row=whole.row,
        outer=whole.outer,
        first_query=whole.first_query + skipped,
        queries=queries,
        cache_row=whole.cache_row,
        first_key=whole.first_key,
        length=whole.length,
        origin=whole.origin + skipped,
    )


@triton.jit
def entry_at(batch: Batch, cache_row: tl.tensor, column: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Return entries of the block table, or -1 where they are not wanted."""
    return tl.load(batch.block_table + cache_row.to(tl.int64) * batch.table_stride + column, wanted, -1)


@triton.jit
def quotient(token: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Return a token's column of the block table."""
    return (token.to(tl.uint32) // PAGE_SIZE).to(tl.int32)


@triton.jit
def remainder(token: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Return a token's place within its page. Without a sign, that is one instruction for a power of two."""
    return (token.to(tl.uint32) % PAGE_SIZE).to(tl.int32)


@triton.jit
def is_page(batch: Batch, entry: tl.tensor) -> tl.tensor:
    return (entry >= 0) & (entry < batch.num_pages)


@triton.jit
def page_of(batch: Batch, entry: tl.tensor) -> tl.tensor:
    """Return the page that an entry of the block table names, as an int32, or -1 if the cache has no such page."""
    return tl.where(is_page(batch, entry), entry, -1).to(tl.int32)


@triton.jit
def packed_tile(
    starts: tl.tensor, size: tl.tensor, tokens: tl.tensor, tile: tl.tensor, PER_TOKEN: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Return the sequence of a packed batch that owns a tile, and the tile's number within it.

    Sequence `i` has the tiles from `starts[i] * PER_TOKEN // BLOCK + i` on, which leaves each room for a partial one.
    The starts never fall: see `packing`.
    """
    low = tile * 0
    high = size
    while high - low > 1:
        middle = (low + high) // 2
        begun = read(starts + middle, 0, tokens) * PER_TOKEN // BLOCK + middle <= tile
        low = tl.where(begun, middle, low)
        high = tl.where(begun, high, middle)
    return low, tile - read(starts + low, 0, tokens) * PER_TOKEN // BLOCK - low
