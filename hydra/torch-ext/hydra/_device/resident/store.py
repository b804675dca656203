"""Appending tokens, and indexing the pages that they complete."""

import triton
import triton.language as tl

from ..._common.device.numerics import narrow
from ..._common.device.ptx import follow_previous_kernel
from ..memory import View, address, aligned
from ..sequences import read


@triton.jit
def index_block(
    keys: tl.tensor, whole: tl.tensor, codes: tl.tensor, levels: tl.tensor, column: tl.tensor, V: tl.constexpr
) -> None:
    """Cut each channel's range over the `whole` keys in four. A code stands for the middle of its quarter."""
    low = tl.min(tl.where(whole, keys, float("inf")), 0)
    high = tl.max(tl.where(whole, keys, float("-inf")), 0)
    step, real = (high - low) * 0.25, column < V.dim.size
    code = (keys >= low + step).to(tl.int32) + (keys >= low + 2 * step).to(tl.int32) + (keys >= high - step)
    packed = tl.sum(code.reshape(V.block // 4, 4, V.chunk) << (2 * tl.arange(0, 4))[None, :, None], 1)
    tl.store(codes + tl.arange(0, V.block // 4)[:, None] * V.dim.size + column, packed.to(tl.uint8), real[None, :])
    tl.store(levels + column, narrow(low + 0.5 * step, tl.bfloat16), real)
    tl.store(levels + V.dim.size + column, narrow(step, tl.bfloat16), real)


@triton.jit
def hydra_resident_store(
    k: View,
    v: View,
    counts: tl.tensor,
    lengths: tl.tensor,
    overflowed: tl.tensor,
    arrivals: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    levels: tl.tensor,
    pool_keys: tl.tensor,
    pool_values: tl.tensor,
    frames: tl.tensor,
    evicted: tl.tensor,
    counts_stride: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    kv_heads: tl.tensor,
    max_tokens: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    slots: tl.tensor,
    blocks: tl.tensor,
    V: tl.constexpr,
) -> None:
    """A program takes `V.chunk` channels of the new tokens that fall into one block of the index. A ring has none.

    So that a step can be undone, a ring keeps the key and the value that its first new token replaces in `evicted`,
    and a launch without tokens indexes each row's last block again.
    """
    SLICES: tl.constexpr = (V.dim.size + V.chunk - 1) // V.chunk
    follow_previous_kernel(V)
    item, column = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * V.chunk + tl.arange(0, V.chunk)
    stream, row, head = (item // parts).to(tl.int64), item // parts // kv_heads, item // parts % kv_heads
    start, count = tl.maximum(tl.load(lengths + row), 0), tokens
    if counts is not None:
        count = read(counts + row * counts_stride, 0, tokens)
    fits = start + count <= max_tokens
    stop = tl.where(fits, start + count, start)

    first = start - ((start - sinks) & (V.block - 1)) + item % parts * V.block
    token, real = first + tl.arange(0, V.block)[:, None], column < V.dim.size
    new = (token >= start) & (token < stop)
    if codes is None:
        new &= (token < sinks) | (token >= stop - window)
        slot = tl.where(token < sinks, token, sinks + (token - sinks) % window)
    else:
        slot = token + (-sinks & (V.page_size - 1))
    k_view, v_view = aligned(k, V.aligned), aligned(v, V.aligned)
    new_k = tl.load(address(k_view, row, head, token - start) + column.to(tl.int64) * k_view.strides.dim, new & real, 0)
    new_v = tl.load(address(v_view, row, head, token - start) + column.to(tl.int64) * v_view.strides.dim, new & real, 0)
    cell = (stream * slots + slot) * V.dim.size + column
    if frames is not None:
        frame = tl.load(frames + (stream * slots + slot) // V.page_size, (token >= 0) & (token < stop), -1)
        copy = (frame.to(tl.int64) * V.page_size + slot % V.page_size) * V.dim.size + column
    if evicted is not None:
        replaced = (token == start) & new & real
        old_k = tl.load(keys + cell, replaced)
        old_v = tl.load(values + cell, replaced)

    # The row's last program to have read its length moves it on.
    tl.debug_barrier()
    if tl.atomic_add(arrivals + row, 1, sem="acq_rel", scope="gpu") == kv_heads * parts * SLICES - 1:
        tl.store(arrivals + row, 0)
        tl.store(lengths + row, stop)
    tl.store(overflowed + stream, 1, not fits)
    if evicted is not None:
        kept = evicted + (2 * stream + token * 0) * V.dim.size + column
        tl.store(kept, old_k, replaced)
        tl.store(kept + V.dim.size, old_v, replaced)

    tl.store(keys + cell, new_k, new & real)
    tl.store(values + cell, new_v, new & real)
    if frames is not None:
        tl.store(pool_keys + copy, new_k, new & (frame >= 0) & real)
        tl.store(pool_values + copy, new_v, new & (frame >= 0) & real)

    if codes is not None:
        paged = stop - ((stop - sinks) & (V.page_size - 1))  # where the whole pages end
        if first >= sinks and paged > tl.where(tokens == 0, first, tl.maximum(start, first)):
            old = token < start
            if frames is not None:
                new_k = tl.where(old, tl.load(pool_keys + copy, old & (frame >= 0) & real, 0), new_k)
                old &= frame < 0
            new_k = tl.where(old, tl.load(keys + cell, old & real, 0), new_k)
            at = (stream * blocks + (first - sinks) // V.block) * V.dim.size
            index_block(new_k.to(tl.float32), token < paged, codes + at * (V.block // 4), levels + at * 2, column, V)
