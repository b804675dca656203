"""Writing new keys and values into the cache, with the rotary embedding. A block takes one token of one KV head.

A token finds no room past the end of its row, in a missing page, or in a row beyond the cache. The queries that would
see it are flagged as *lost*, and the attention gives them NaN. A negative row is padding, and loses nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import narrow
from .._common.device.ptx import follow_previous_kernel
from .e4m3 import Scale, encode, scale_at
from .geometry import Mask
from .memory import ResultShape, View, address, inside, load_rows, result_index, row_pointers
from .sequences import Batch, cached_keys, entry_at, is_page, read

# Entries of the table that a block checks at a time.
PAGES = tl.constexpr(128)


class Angles(NamedTuple):
    cos: tl.tensor
    sin: tl.tensor
    positions: tl.tensor


@triton.jit
def rotated(
    x: View, addresses: tl.tensor, live: tl.tensor, angles: Angles, position: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Rows of `x` in fp32, with their first `V.pairs` pairs of elements turned."""
    value = load_rows(x, addresses, live, V.qk).to(tl.float32)
    if V.pairs:
        column = tl.arange(0, V.qk.tile)
        if V.rotary_interleaved:
            pair, second, partner = column // 2, column % 2 == 1, column ^ 1
        else:
            pair, second, partner = column % V.pairs, column >= V.pairs, (column + V.pairs) % (2 * V.pairs)
        turns = column < 2 * V.pairs
        angle = tl.minimum(position, angles.positions - 1).to(tl.int64) * V.pairs + pair
        cos, sin = tl.load(angles.cos + angle, turns).to(tl.float32), tl.load(angles.sin + angle, turns).to(tl.float32)
        other = tl.load(addresses[:, None] + partner.to(tl.int64) * x.strides.dim, live[:, None] & turns, 0).to(
            tl.float32
        )
        value = tl.where(turns, value * cos + other * tl.where(second, sin, -sin), value)
    return value


@triton.jit
def write(
    cache: View,
    addresses: tl.tensor,
    room: tl.tensor,
    value: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V: tl.constexpr,
) -> None:
    if V.fp8:
        value = encode(tl.div_rn(value, tl.full((), 1.0, tl.float32) * scale))
    else:
        value = narrow(value, cache.pointer.dtype.element_ty)
    tl.store(addresses[:, None] + tl.arange(0, DIM.tile).to(tl.int64) * cache.strides.dim, value, inside(room, DIM))


@triton.jit
def lacks_room(batch: Batch, row: tl.tensor, first: tl.tensor, stop: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Whether one of a row's tokens from `first` to before `stop` does."""
    holder = row
    lacking = stop > batch.keys
    if batch.cache_batch_idx is not None:
        holder = read(batch.cache_batch_idx + row, -1, batch.cache_batch)
        lacking |= holder == batch.cache_batch
    wanted = (first < stop) & (holder >= 0)
    if V.page_size:
        end = tl.where(wanted & ~lacking, tl.cdiv(stop, V.page_size), 0)
        for start in tl.range(first // V.page_size, end, PAGES, num_stages=1):
            column = start + tl.arange(0, PAGES)
            missing = (column < end) & ~is_page(batch, entry_at(batch, holder, column, column < end))
            lacking |= tl.max(missing.to(tl.int32)) > 0
    return wanted & lacking


@triton.jit
def hydra_append(
    q: View,
    k: View,
    v: View,
    new_k: View,
    new_v: View,
    k_scale: Scale,
    v_scale: Scale,
    angles: Angles,
    batch: Batch,
    mask: Mask,
    rotated_q: tl.tensor,
    lost: tl.tensor,
    kv_heads: tl.tensor,
    steps: tl.tensor,
    V: tl.constexpr,
) -> None:
    """A block takes the query and the new token of one step. There are as many `steps` as the longer of the two has."""
    tl.static_assert(2 * V.pairs <= V.qk.size, "the rotated pairs must fit in the head dim")
    item = tl.program_id(0)
    row = item // kv_heads // steps
    step = item // kv_heads % steps
    kv_head = item % kv_heads
    follow_previous_kernel(V)
    cached = cached_keys(batch, row)

    if kv_head == 0 and step < batch.tokens:
        place = batch.appended - batch.tokens + step  # This is the query's place among the new tokens.
        first_seen = cached + tl.maximum(place - mask.window_left, 0)
        seen_stop = cached + tl.minimum(place + mask.window_right + 1, batch.appended)
        tl.store(lost + row.to(tl.int64) * batch.tokens + step, lacks_room(batch, row, first_seen, seen_stop, V))

    if V.pairs:
        member = tl.arange(0, V.block_group)
        head = kv_head * V.group + member
        live = (member < V.group) & (step < batch.tokens)
        query = rotated(q, address(q, row, head, step), live, angles, cached + step * V.queries_advance, V)
        index = result_index(row, head, step, ResultShape(heads=kv_heads * V.group, tokens=batch.tokens), V)
        tl.store(row_pointers(rotated_q, index, V.qk), narrow(query, rotated_q.dtype.element_ty), inside(live, V.qk))

    new = step + tl.arange(0, 1)
    holder = row
    token = cached + new
    room = (new < batch.appended) & (token < batch.keys)
    if batch.cache_batch_idx is not None:
        holder = read(batch.cache_batch_idx + row, -1, batch.cache_batch)
        room &= (holder >= 0) & (holder < batch.cache_batch)
    if V.page_size:
        holder = entry_at(batch, holder, token // V.page_size, room)
        room = is_page(batch, holder)
        token &= V.page_size - 1

    key = rotated(new_k, address(new_k, row, kv_head, new), room, angles, cached + step, V)
    key_scale = scale_at(k_scale, row, kv_head)
    write(k, address(k, holder, kv_head, token), room, key, key_scale, V.qk, V)
    value = load_rows(new_v, address(new_v, row, kv_head, new), room, V.v).to(tl.float32)
    value_scale = scale_at(v_scale, row, kv_head)
    write(v, address(v, holder, kv_head, token), room, value, value_scale, V.v, V)
