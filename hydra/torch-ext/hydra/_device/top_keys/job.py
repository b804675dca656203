"""The arguments of the kernels, and what they say about queries and keys.

Scores are kept as *ranks*: integers in the same order. Each query has a row of them in the scratch memory, which covers
the whole tiles of keys that its range touches. A *group* is some consecutive queries of one sequence, its *members*,
which are scored together. One *pass* of the kernels takes as many groups as the scratch memory has rows for.

The functions here make no tensor of their own, so Gluon kernels can call them too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..sequences import quotient, remainder

TILE = tl.constexpr(64)
ABSENT = tl.constexpr(-(2**31))  # The rank of a key that is outside the range, or whose page is missing.
LOWEST = tl.constexpr(-0x7F800000)  # That of -inf.
HIGHEST = tl.constexpr(0x7F800001)  # That of NaN, just above that of inf.


class ByQuery(NamedTuple):
    """A tensor `[batch, queries, heads, dim]`, which may lack the last dims."""

    pointer: tl.tensor
    stride_batch: tl.tensor
    stride_query: tl.tensor
    stride_head: tl.tensor
    stride_dim: tl.tensor


class ByKey(NamedTuple):
    """A tensor `[pages, page_size, dim]`, which may lack the last dim. Keys without a table are one page."""

    pointer: tl.tensor
    stride_page: tl.tensor
    stride_token: tl.tensor  # It is None if the tokens are adjacent.
    stride_dim: tl.tensor


class Table(NamedTuple):
    pointer: tl.tensor
    stride_batch: tl.tensor
    stride_entry: tl.tensor
    pages: tl.tensor  # How many there are in the cache.


class Pass(NamedTuple):
    """What all kernels know of a pass."""

    starts: ByQuery
    ends: ByQuery
    table: Table
    queries: tl.tensor  # For each sequence.
    positions: tl.tensor  # The ranges are clamped to this.
    max_keys: tl.tensor
    first_group: tl.tensor
    groups: tl.tensor
    scratch: tl.tensor
    pitch: tl.tensor  # From one row of the scratch memory to the next.


class Operands(NamedTuple):
    q: ByQuery
    weights: ByQuery
    k: ByKey
    scales: ByKey


@triton.jit
def query_at(job: Pass, group: tl.tensor, members: tl.tensor) -> tl.tuple:
    """Return the sequence of a group of this pass, and the number of its first query there."""
    groups = (job.queries + members - 1) // members
    return (job.first_group + group) // groups, (job.first_group + group) % groups * members


@triton.jit
def pointers_at(x: ByQuery, sequence: tl.tensor, query: tl.tensor) -> tl.tensor:
    return x.pointer + sequence.to(tl.int64) * x.stride_batch + query.to(tl.int64) * x.stride_query


@triton.jit
def bound_at(job: Pass, bounds: ByQuery, sequence: tl.tensor, query: tl.tensor, live: tl.tensor) -> tl.tensor:
    bound = tl.load(pointers_at(bounds, sequence, query), live, 0)
    if bound.dtype != tl.int64:
        bound = bound.to(tl.int32)
    return tl.minimum(tl.maximum(bound, 0), job.positions).to(tl.int32)


@triton.jit
def range_of(job: Pass, sequence: tl.tensor, query: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Return the first key that a query may choose, and the end. Both are 0 if there is none, or no such query."""
    live = wanted & (query < job.queries)
    if job.ends.pointer is None:
        end = tl.where(live, job.positions, 0)
    else:
        end = bound_at(job, job.ends, sequence, query, live)
    start = tl.maximum(end - job.max_keys, 0)
    if job.starts.pointer is not None:
        start = tl.maximum(start, bound_at(job, job.starts, sequence, query, live))
    return tl.where(start < end, start, 0), tl.where(start < end, end, 0)


@triton.jit
def tiles_of(start: tl.tensor, end: tl.tensor) -> tl.tuple:
    """Return the first tile that a range touches, and the end of those tiles."""
    return quotient(start, TILE), quotient(end + (TILE - 1), TILE)


@triton.jit
def entry_at(job: Pass, sequence: tl.tensor, position: tl.tensor, wanted: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Start loading the table's entry for a position. It is -1 for one that is not wanted or does not exist."""
    wanted = wanted & (position < job.positions)
    if V.page_size:
        row = job.table.pointer + sequence.to(tl.int64) * job.table.stride_batch
        return tl.load(row + quotient(position, V.page_size).to(tl.int64) * job.table.stride_entry, wanted, -1)
    else:
        return tl.where(wanted, 0, -1)


@triton.jit
def look_up(
    job: Pass, sequence: tl.tensor, tile: tl.tensor, end: tl.tensor, offset: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Return the entries for these keys of a tile, unless that is past `end`. A tile within a page has only one."""
    if V.tiles_in_pages:
        return entry_at(job, sequence, tile * TILE, tile < end, V)
    else:
        return entry_at(job, sequence, tile * TILE + offset, tile < end, V)


@triton.jit
def is_page(job: Pass, entry: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.page_size:
        return (entry >= 0) & (entry < job.table.pages)
    else:
        return entry >= 0


@triton.jit
def pointers_in_tile(
    x: ByKey, entry: tl.tensor, tile: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Return where these keys of a tile begin, which have `WIDTH` elements each. `entry` comes from `look_up`."""
    if x.stride_token is None:
        stride = WIDTH
    else:
        stride = x.stride_token
    if V.page_size == 0:
        return x.pointer + (tile * TILE).to(tl.int64) * stride + offset * stride
    elif V.tiles_in_pages:
        first = entry.to(tl.int64) * x.stride_page + remainder(tile * TILE, V.page_size).to(tl.int64) * stride
        return x.pointer + first + offset * stride
    else:
        token = remainder(tile * TILE + offset, V.page_size).to(tl.int64)
        return x.pointer + entry.to(tl.int64) * x.stride_page + token * stride


@triton.jit
def key_pointers(k: ByKey, entry: tl.tensor, tile: tl.tensor, offset: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return pointers_in_tile(k, entry, tile, offset, V.dim.size, V)


@triton.jit
def scale_pointers(scales: ByKey, entry: tl.tensor, tile: tl.tensor, offset: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """If the scales follow the codes of each page, `scales` has the pages' bytes."""
    if scales.pointer.dtype.element_ty == tl.uint8:
        pointers = pointers_in_tile(scales, entry, tile, offset, 4, V) + V.page_size * V.dim.size
        return pointers.to(tl.pointer_type(tl.float32))
    else:
        return pointers_in_tile(scales, entry, tile, offset, 1, V)


@triton.jit
def rank_of(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(score == score, tl.where(bits < 0, -magnitude, magnitude), HIGHEST)


@triton.jit
def weighted(products: tl.tensor, weights: tl.tensor, live: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the terms of the scores. The columns that are not `live` only pad the heads."""
    terms = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * weights
    if V.heads % V.head_tile:  # Their zeros would make NaN of an infinite key.
        terms = tl.where(live, terms, 0.0)
    return terms


@triton.jit
def store_ranks(
    rows: tl.tensor,
    scores: tl.tensor,
    present: tl.tensor,
    tile: tl.tensor,
    offset: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
) -> None:
    """Store a tile's scores `[keys, queries]` for each query whose range touches it. `rows` is from `rows_of`."""
    position = tile * TILE + offset
    first_tile, end_tile = tiles_of(start, end)
    ranks = tl.where(present & (position >= start) & (position < end), rank_of(scores), ABSENT)
    tl.store(rows + position, ranks, (tile >= first_tile) & (tile < end_tile))


@triton.jit
def rows_of(job: Pass, row: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Return where position 0 would lie in these rows of the scratch memory."""
    return job.scratch + (row * job.pitch - quotient(start, TILE) * TILE)
