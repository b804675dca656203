"""Writing new keys and values into the cache, with the rotary embedding. A block takes one token of one KV head.

A token finds no room past the end of its row, in a missing page, or in a row beyond the cache. The queries that would
see it are flagged as *lost*, and the attention gives them NaN. A negative row is padding, and loses nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .e4m3 import Scale, encode, scale_at
from .memory import View, address, follow_previous_kernel, inside, load_rows, result_rows
from .numerics import narrow
from .sequences import Batch, cached_keys, entry_at, is_page, read
from .specialisation import specialised_on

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
    value = load_rows(x, addresses, live, V).to(tl.float32)
    if V.pairs:
        column = tl.arange(0, V.block_d)
        if V.interleaved:
            pair, second, partner = column // 2, column % 2 == 1, column ^ 1
        else:
            pair, second, partner = column % V.pairs, column >= V.pairs, (column + V.pairs) % (2 * V.pairs)
        turns = column < 2 * V.pairs
        angle = tl.minimum(position, angles.positions - 1).to(tl.int64) * V.pairs + pair
        cos, sin = tl.load(angles.cos + angle, turns).to(tl.float32), tl.load(angles.sin + angle, turns).to(tl.float32)
        other = tl.load(addresses[:, None] + partner.to(tl.int64) * x.d, live[:, None] & turns, 0).to(tl.float32)
        value = tl.where(turns, value * cos + other * tl.where(second, sin, -sin), value)
    return value


@triton.jit
def write(
    cache: View, addresses: tl.tensor, room: tl.tensor, value: tl.tensor, scale: tl.tensor, V: tl.constexpr
) -> None:
    if V.fp8:
        value = encode(tl.div_rn(value, tl.full((), 1.0, tl.float32) * scale))
    else:
        value = narrow(value, cache.base.dtype.element_ty)
    tl.store(addresses[:, None] + tl.arange(0, V.block_d).to(tl.int64) * cache.d, value, inside(room, V))


@triton.jit
def lacks_room(batch: Batch, row: tl.tensor, first: tl.tensor, stop: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Whether one of a row's tokens from `first` to before `stop` does."""
    holder = row
    lacking = stop > batch.keys
    if batch.cache_rows is not None:
        holder = read(batch.cache_rows + row, -1, batch.cache_size)
        lacking |= holder == batch.cache_size
    wanted = (first < stop) & (holder >= 0)
    if V.page_size:
        end = tl.where(wanted & ~lacking, tl.cdiv(stop, V.page_size), 0)
        for start in tl.range(first // V.page_size, end, PAGES, num_stages=1):
            column = start + tl.arange(0, PAGES)
            missing = (column < end) & ~is_page(batch, entry_at(batch, holder, column, column < end))
            lacking |= tl.max(missing.to(tl.int32)) > 0
    return wanted & lacking


@specialised_on()
def hydra_append(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, turned_q: tl.tensor, lost: tl.tensor,
    lengths: tl.tensor, k_scales: tl.tensor, v_scales: tl.tensor, table: tl.tensor, cache_rows: tl.tensor,
    new_k: tl.tensor, new_v: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    q_b: tl.int64, q_t: tl.int64, q_h: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_t: tl.int64, k_h: tl.int64, k_d: tl.int64,
    v_b: tl.int64, v_t: tl.int64, v_h: tl.int64, v_d: tl.int64,
    keys: tl.int32, cache_size: tl.int32, holders: tl.int32,
    nk_b: tl.int64, nk_t: tl.int64, nk_h: tl.int64, nk_d: tl.int64,
    nv_b: tl.int64, nv_t: tl.int64, nv_h: tl.int64, nv_d: tl.int64,
    lengths_stride: tl.int64, table_stride: tl.int64,
    k_scale_b: tl.int64, k_scale_h: tl.int64, v_scale_b: tl.int64, v_scale_h: tl.int64,
    kv_heads: tl.int32, tokens: tl.int32, appended: tl.int32, steps: tl.int32, positions: tl.int32,
    behind: tl.int32, ahead: tl.int32, k_scale: tl.float32, v_scale: tl.float32,
    V: tl.constexpr,
) -> None:  # fmt: skip
    item = tl.program_id(0)
    row, step, kv_head = item // kv_heads // steps, item // kv_heads % steps, item % kv_heads
    batch = Batch(
        lengths, table, cache_rows, None, None, None, lengths_stride, table_stride,
        0, tokens, keys, cache_size, holders, appended,
    )  # fmt: skip
    angles = Angles(cos, sin, positions)
    follow_previous_kernel(V)
    cached = cached_keys(batch, row)

    if kv_head == 0 and step < tokens:
        place = appended - tokens + step  # of the query, among the new tokens
        first_seen = cached + tl.maximum(place - behind, 0)
        seen_stop = cached + tl.minimum(place + ahead + 1, appended)
        tl.store(lost + row.to(tl.int64) * tokens + step, lacks_room(batch, row, first_seen, seen_stop, V))

    if V.pairs:
        member = tl.arange(0, V.block_group)
        head, live = kv_head * V.group + member, (member < V.group) & (step < tokens)
        queries = View(q, q_b, q_h, q_t, q_d)
        turned = rotated(queries, address(queries, row, head, step), live, angles, cached + step * V.queries_advance, V)
        target = result_rows(turned_q, row, head, step, (kv_heads * V.group, tokens), V)
        tl.store(target, narrow(turned, turned_q.dtype.element_ty), inside(live, V))

    new = step + tl.arange(0, 1)
    holder, token = row, cached + new
    room = (new < appended) & (token < keys)
    if cache_rows is not None:
        holder = read(cache_rows + row, -1, cache_size)
        room &= (holder >= 0) & (holder < cache_size)
    if V.page_size:
        holder = entry_at(batch, holder, token // V.page_size, room)
        room = is_page(batch, holder)
        token &= V.page_size - 1
    source, cache = View(new_k, nk_b, nk_h, nk_t, nk_d), View(k, k_b, k_h, k_t, k_d)
    key = rotated(source, address(source, row, kv_head, new), room, angles, cached + step, V)
    scale = scale_at(Scale(k_scale, k_scales, k_scale_b, k_scale_h), row, kv_head)
    write(cache, address(cache, holder, kv_head, token), room, key, scale, V)
    source, cache = View(new_v, nv_b, nv_h, nv_t, nv_d), View(v, v_b, v_h, v_t, v_d)
    value = load_rows(source, address(source, row, kv_head, new), room, V).to(tl.float32)
    scale = scale_at(Scale(v_scale, v_scales, v_scale_b, v_scale_h), row, kv_head)
    write(cache, address(cache, holder, kv_head, token), room, value, scale, V)
