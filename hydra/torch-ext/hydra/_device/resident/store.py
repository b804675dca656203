"""Appending tokens, and indexing the pages that they complete."""

import triton
import triton.language as tl

from ..memory import address, follow_previous_kernel, inside, load_rows, view
from ..numerics import narrow
from ..sequences import read
from ..specialisation import specialised_on
from .layout import cells


@triton.jit
def index_block(
    keys: tl.tensor, whole: tl.tensor, codes: tl.tensor, levels: tl.tensor, block: tl.tensor, V: tl.constexpr
) -> None:
    """Cut each channel's range over the `whole` keys in four. A code stands for the middle of its quarter."""
    low = tl.min(tl.where(whole[:, None], keys, float("inf")), 0)
    high = tl.max(tl.where(whole[:, None], keys, float("-inf")), 0)
    step = (high - low) * 0.25
    code = (keys >= low + step).to(tl.int32) + (keys >= low + 2 * step).to(tl.int32) + (keys >= high - step)
    packed = tl.sum(code.reshape(V.block // 4, 4, V.block_d) << (2 * tl.arange(0, 4))[None, :, None], 1)
    column = tl.arange(0, V.block_d)
    real = column < V.head_dim
    tl.store(cells(codes, block * (V.block // 4) + tl.arange(0, V.block // 4), V), packed.to(tl.uint8), real[None, :])
    tl.store(levels + 2 * block * V.head_dim + column, narrow(low + 0.5 * step, tl.bfloat16), real)
    tl.store(levels + (2 * block + 1) * V.head_dim + column, narrow(step, tl.bfloat16), real)


@specialised_on("k", "v", "keys", "values", "codes", "levels", "pool_keys", "pool_values")
def hydra_resident_store(
    k: tl.tensor, v: tl.tensor, counts: tl.tensor,
    lengths: tl.tensor, overflowed: tl.tensor, arrivals: tl.tensor, keys: tl.tensor, values: tl.tensor,
    codes: tl.tensor, levels: tl.tensor, pool_keys: tl.tensor, pool_values: tl.tensor, frames: tl.tensor,
    k_b: tl.int64, k_h: tl.int64, k_t: tl.int64, k_d: tl.int64,
    v_b: tl.int64, v_h: tl.int64, v_t: tl.int64, v_d: tl.int64,
    counts_stride: tl.int64, tokens: tl.int32, parts: tl.int32,
    kv_heads: tl.int32, max_tokens: tl.int64, sinks: tl.int32, window: tl.int32, slots: tl.int32, blocks: tl.int32,
    V: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes the new tokens that fall into one block of the index."""
    follow_previous_kernel(V)
    stream, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    row, head = (tl.program_id(0) // parts) // kv_heads, (tl.program_id(0) // parts) % kv_heads
    start, count = tl.maximum(tl.load(lengths + row), 0), tokens
    if counts is not None:
        count = read(counts + row * counts_stride, 0, tokens)
    fits = start + count <= max_tokens
    stop = tl.where(fits, start + count, start)

    first = start - ((start - sinks) & (V.block - 1)) + part * V.block
    token = first + tl.arange(0, V.block)
    new = (token >= start) & (token < stop)
    if codes is None:
        new &= (token < sinks) | (token >= stop - window)
        slot = tl.where(token < sinks, token, sinks + (token - sinks) % window)
    else:
        slot = token + (-sinks & (V.page_size - 1))
    k_view, v_view = view(k, k_b, k_h, k_t, k_d, V.aligned), view(v, v_b, v_h, v_t, v_d, V.aligned)
    new_k = load_rows(k_view, address(k_view, row, head, token - start), new, V)
    new_v = load_rows(v_view, address(v_view, row, head, token - start), new, V)
    if frames is not None:
        frame = tl.load(frames + (stream * slots + slot) // V.page_size, (token >= 0) & (token < stop), -1)
        copy = frame.to(tl.int64) * V.page_size + slot % V.page_size

    # The row's last program to have read its length moves it on.
    tl.debug_barrier()
    if tl.atomic_add(arrivals + row, 1, sem="acq_rel", scope="gpu") == kv_heads * parts - 1:
        tl.store(arrivals + row, 0)
        tl.store(lengths + row, stop)
        tl.store(overflowed + row, 1, not fits)

    tl.store(cells(keys, stream * slots + slot, V), new_k, inside(new, V))
    tl.store(cells(values, stream * slots + slot, V), new_v, inside(new, V))
    if frames is not None:
        tl.store(cells(pool_keys, copy, V), new_k, inside(new & (frame >= 0), V))
        tl.store(cells(pool_values, copy, V), new_v, inside(new & (frame >= 0), V))

    if codes is not None:
        paged = stop - ((stop - sinks) & (V.page_size - 1))  # where the whole pages end
        if first >= sinks and paged > tl.maximum(start, first):
            old = token < start
            if frames is not None:
                pooled = old & (frame >= 0)
                new_k = tl.where(pooled[:, None], tl.load(cells(pool_keys, copy, V), inside(pooled, V), 0), new_k)
                old &= frame < 0
            new_k = tl.where(old[:, None], tl.load(cells(keys, stream * slots + slot, V), inside(old, V), 0), new_k)
            block = stream * blocks + (first - sinks) // V.block
            index_block(new_k.to(tl.float32), token < paged, codes, levels, block, V)
