"""Where a batch's sequences lie, and how long they are.

Every number that is read from the device is clamped or checked here, so that none can lead outside a tensor.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Batch(NamedTuple):
    """An index tensor that the call lacks is None. *Holders* are the cache's first dim: its rows, or its pages."""

    lengths: tl.tensor
    table: tl.tensor
    cache_rows: tl.tensor
    leftpad: tl.tensor
    q_starts: tl.tensor
    k_starts: tl.tensor
    lengths_stride: tl.tensor
    table_stride: tl.tensor
    size: tl.tensor
    tokens: tl.tensor  # along q's token dim
    keys: tl.tensor  # along k's, or in a row of the table
    cache_size: tl.tensor  # the rows that `cache_rows` may name
    holders: tl.tensor
    appended: tl.tensor


class Sequence(NamedTuple):
    row: tl.tensor  # of the batch
    outer: tl.tensor  # along q's batch dim, which a packed q lacks
    first_query: tl.tensor
    queries: tl.tensor
    cache_row: tl.tensor  # of k, or of the table
    first_key: tl.tensor
    length: tl.tensor
    origin: tl.tensor  # the first query's position among the keys


class Lost(NamedTuple):
    """`[batch, tokens]` flags, or None: the queries that would see a token for which the cache had no room."""

    flags: tl.tensor
    b: tl.tensor
    t: tl.tensor


@triton.jit
def spoiler(lost: Lost, row: tl.tensor, query: tl.tensor, live: tl.tensor) -> tl.tensor:
    """NaN for such a query, and 0 for the others. Added to a sum of weights, it reaches the output and the lse."""
    flag = tl.load(lost.flags + row.to(tl.int64) * lost.b + query.to(tl.int64) * lost.t, live, 0)
    return tl.where(flag != 0, float("nan"), 0.0)


@triton.jit
def read(pointer: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer).to(tl.int64), low), high).to(tl.int32)


@triton.jit
def cached_keys(batch: Batch, row: tl.tensor) -> tl.tensor:
    """Before this call's new ones, and with the left padding."""
    return read(batch.lengths + row.to(tl.int64) * batch.lengths_stride, 0, batch.keys)


@triton.jit
def sequence_at(batch: Batch, row: tl.tensor, V: tl.constexpr) -> Sequence:
    """`row` may be a vector."""
    zero = row * 0
    outer, first_query, queries = row, zero, zero + batch.tokens
    cache_row, first_key, end = row, zero, zero + batch.keys
    if batch.q_starts is not None:
        outer, first_query = zero, read(batch.q_starts + row, 0, batch.tokens)
        queries = read(batch.q_starts + row + 1, first_query, batch.tokens) - first_query
        if V.page_size:
            end = read(batch.k_starts + row + 1, 0, 2**31 - 1) - read(batch.k_starts + row, 0, 2**31 - 1)
            end = tl.minimum(end, batch.keys)
        else:
            cache_row, first_key = zero, read(batch.k_starts + row, 0, batch.keys)
            end = read(batch.k_starts + row + 1, first_key, batch.keys)
    if batch.lengths is not None:
        end = cached_keys(batch, row) + batch.appended  # New tokens that find no room keep their positions.
    if batch.leftpad is not None:
        first_key = read(batch.leftpad + row, 0, batch.keys)
    length = end - first_key
    if V.indirect:
        length = tl.maximum(tl.minimum(end, batch.keys) - first_key, 0)
    if batch.cache_rows is not None:
        cache_row = read(batch.cache_rows + row, -1, batch.cache_size)
        length = tl.where((cache_row >= 0) & (cache_row < batch.cache_size), length, 0)
    return Sequence(row, outer, first_query, queries, cache_row, first_key, length, end - first_key - queries)


@triton.jit
def entry_at(batch: Batch, cache_row: tl.tensor, column: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Of the table, or -1 where it is not wanted."""
    return tl.load(batch.table + cache_row.to(tl.int64) * batch.table_stride + column, wanted, -1)


@triton.jit
def is_page(batch: Batch, entry: tl.tensor) -> tl.tensor:
    return (entry >= 0) & (entry < batch.holders)


@triton.jit
def packed_tile(starts: tl.tensor, size: tl.tensor, tokens: tl.tensor, tile: tl.tensor, PER_TOKEN: tl.constexpr,
                BLOCK: tl.constexpr) -> tl.tuple:  # fmt: skip
    """The sequence of a packed batch that owns a tile, and the tile's number within it.

    Sequence `i` has the tiles from `starts[i] * PER_TOKEN // BLOCK + i` on, which leaves each room for a partial one.
    The starts never fall: see `packing`.
    """
    low, high = tile * 0, size
    while high - low > 1:
        middle = (low + high) // 2
        begun = read(starts + middle, 0, tokens) * PER_TOKEN // BLOCK + middle <= tile
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle)
    return low, tile - read(starts + low, 0, tokens) * PER_TOKEN // BLOCK - low
