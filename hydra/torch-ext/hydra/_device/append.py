"""Writing new keys and values into the cache, with the rotary embedding. A block takes one token of one KV head.

A token finds no room past the end of its row, after a negative length, in a missing page, or in a row beyond the cache.
The queries that would see it are flagged as *lost*, and the attention gives them NaN. A negative row is padding, and
loses nothing.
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

# A block checks this many entries of the block table at a time.
PAGES = tl.constexpr(128)


class Angles(NamedTuple):
    """The rotary embedding's tables, which are contiguous `[positions, V.pairs]`."""

    cos: tl.tensor
    sin: tl.tensor
    positions: tl.tensor


@triton.jit
def rotated(
    x: View, addresses: tl.tensor, live: tl.tensor, angles: Angles, position: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Load rows of `x` as fp32, and rotate their first `V.pairs` pairs of elements."""
    value = load_rows(x, addresses, live, V.qk).to(tl.float32)
    if V.pairs:
        column = tl.arange(0, V.qk.tile)
        if V.rotary_interleaved:
            pair = column // 2
            is_second = column % 2 == 1
            partner = column ^ 1
        else:
            pair = column % V.pairs
            is_second = column >= V.pairs
            partner = (column + V.pairs) % (2 * V.pairs)
        rotates = column < 2 * V.pairs
        angle = tl.minimum(position, angles.positions - 1).to(tl.int64) * V.pairs + pair
        cos = tl.load(angles.cos + angle, rotates).to(tl.float32)
        sin = tl.load(angles.sin + angle, rotates).to(tl.float32)
        partner_pointers = addresses[:, None] + partner.to(tl.int64) * x.strides.dim
        other = tl.load(partner_pointers, live[:, None] & rotates, 0).to(tl.float32)
        value = tl.where(rotates, value * cos + other * tl.where(is_second, sin, -sin), value)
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
    """Store fp32 rows in the cache's dtype, where they have `room`. Only an FP8 cache uses `scale`."""
    if V.fp8:
        value = encode(tl.div_rn(value, tl.full((), 1.0, tl.float32) * scale))
    else:
        value = narrow(value, cache.pointer.dtype.element_ty)
    tl.store(addresses[:, None] + tl.arange(0, DIM.tile).to(tl.int64) * cache.strides.dim, value, inside(room, DIM))


@triton.jit
def lacks_room(batch: Batch, row: tl.tensor, first: tl.tensor, stop: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return whether any of a batch row's tokens from `first` to before `stop` has no place in the cache."""
    outer = row
    lacking = stop > batch.keys
    if batch.cache_batch_idx is not None:
        outer = read(batch.cache_batch_idx + row, -1, batch.cache_batch)
        lacking |= outer == batch.cache_batch
    wanted = (first < stop) & (outer >= 0)
    if V.page_size:
        end = tl.where(wanted & ~lacking, tl.cdiv(stop, V.page_size), 0)
        for start in tl.range(first // V.page_size, end, PAGES, num_stages=1):
            column = start + tl.arange(0, PAGES)
            missing = (column < end) & ~is_page(batch, entry_at(batch, outer, column, column < end))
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
    """Handle one step's query and new token. There are as many `steps` as queries or new tokens, whichever is more."""
    tl.static_assert(2 * V.pairs <= V.qk.size, "the rotated pairs must fit in the head dim")
    tl.static_assert(V.group <= V.block_group, "a group's query heads must fit in one tile")
    item = tl.program_id(0)
    row = item // kv_heads // steps
    step = item // kv_heads % steps
    kv_head = item % kv_heads
    follow_previous_kernel(V)
    cached = cached_keys(batch, row)
    cached = tl.where(cached < 0, batch.keys, cached)  # The row counts as full, so its tokens stay as they are.

    # Flag the query if it is lost. All heads would agree, so one does it.
    if kv_head == 0 and step < batch.tokens:
        place = batch.appended - batch.tokens + step  # This is the query's place among the new tokens.
        first_seen = cached + tl.maximum(place - mask.window_left, 0)
        seen_stop = cached + tl.minimum(place + mask.window_right + 1, batch.appended)
        tl.store(lost + row.to(tl.int64) * batch.tokens + step, lacks_room(batch, row, first_seen, seen_stop, V))

    # Rotate the query, for each head of the group.
    if V.pairs:
        member = tl.arange(0, V.block_group)
        head = kv_head * V.group + member
        live = (member < V.group) & (step < batch.tokens)
        query = rotated(q, address(q, row, head, step), live, angles, cached + step * V.queries_advance, V)
        index = result_index(row, head, step, ResultShape(heads=kv_heads * V.group, tokens=batch.tokens), V)
        tl.store(row_pointers(rotated_q, index, V.qk), narrow(query, rotated_q.dtype.element_ty), inside(live, V.qk))

    # Find the new token's place. `outer` is its index along the cache's first dim: a row, or a page.
    new = step + tl.arange(0, 1)
    outer = row
    token = cached + new
    room = (new < batch.appended) & (token < batch.keys)
    if batch.cache_batch_idx is not None:
        outer = read(batch.cache_batch_idx + row, -1, batch.cache_batch)
        room &= (outer >= 0) & (outer < batch.cache_batch)
    if V.page_size:
        outer = entry_at(batch, outer, token // V.page_size, room)
        room = is_page(batch, outer)
        token %= V.page_size

    key = rotated(new_k, address(new_k, row, kv_head, new), room, angles, cached + step, V)
    key_scale = scale_at(k_scale, row, kv_head)
    write(k, address(k, outer, kv_head, token), room, key, key_scale, V.qk, V)
    value = load_rows(new_v, address(new_v, row, kv_head, new), room, V.v).to(tl.float32)
    value_scale = scale_at(v_scale, row, kv_head)
    write(v, address(v, outer, kv_head, token), room, value, value_scale, V.v, V)
