"""Appending tokens, and indexing the pages that they complete."""

import triton
import triton.language as tl

from ..._common.device.numerics import narrow
from ..._common.device.ptx import follow_previous_kernel
from ..memory import View, address, aligned
from ..sequences import read
from .layout import assert_page_layout


@triton.jit
def index_block(
    keys: tl.tensor, in_whole_page: tl.tensor, codes: tl.tensor, levels: tl.tensor, column: tl.tensor, V: tl.constexpr
) -> None:
    """Cut each channel's range over the block's whole pages in four. A code stands for the middle of its quarter."""
    low = tl.min(tl.where(in_whole_page, keys, float("inf")), 0)
    high = tl.max(tl.where(in_whole_page, keys, float("-inf")), 0)
    step = (high - low) * 0.25
    in_dim = column < V.dim.size
    code = (keys >= low + step).to(tl.int32) + (keys >= low + 2 * step).to(tl.int32) + (keys >= high - step)
    packed = tl.sum(code.reshape(V.block // 4, 4, V.chunk) << (2 * tl.arange(0, 4))[None, :, None], 1)
    tl.store(codes + tl.arange(0, V.block // 4)[:, None] * V.dim.size + column, packed.to(tl.uint8), in_dim[None, :])
    tl.store(levels + column, narrow(low + 0.5 * step, tl.bfloat16), in_dim)
    tl.store(levels + V.dim.size + column, narrow(step, tl.bfloat16), in_dim)


@triton.jit
def hydra_resident_store(
    k: View,
    v: View,
    new_lengths: tl.tensor,
    lengths: tl.tensor,
    overflowed: tl.tensor,
    arrivals: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    levels: tl.tensor,
    pool_keys: tl.tensor,
    pool_values: tl.tensor,
    page_frames: tl.tensor,
    evicted: tl.tensor,
    new_lengths_stride: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    kv_heads: tl.tensor,
    max_tokens: tl.tensor,
    sink_tokens: tl.tensor,
    window: tl.tensor,
    slots: tl.tensor,
    blocks: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Store `V.chunk` channels of the new tokens that fall into one block, and index it. A ring has no index.

    So that a step can be undone, a ring keeps the key and the value that its first new token replaces in `evicted`,
    and a launch without tokens indexes each row's last block again.
    """
    tl.static_assert((V.block & (V.block - 1)) == 0, "a block's size must be a power of two")
    SLICES: tl.constexpr = (V.dim.size + V.chunk - 1) // V.chunk
    follow_previous_kernel(V)
    item = tl.program_id(0) // SLICES
    column = tl.program_id(0) % SLICES * V.chunk + tl.arange(0, V.chunk)
    kv_row = (item // parts).to(tl.int64)
    row = item // parts // kv_heads
    head = item // parts % kv_heads
    start = tl.maximum(tl.load(lengths + row), 0)
    added = tokens
    if new_lengths is not None:
        added = read(new_lengths + row * new_lengths_stride, 0, tokens)
    fits = start + added <= max_tokens
    stop = tl.where(fits, start + added, start)

    # Blocks are counted from the end of the sink tokens, so the block of a sink token may begin before token 0.
    block_start = start - ((start - sink_tokens) & (V.block - 1)) + item % parts * V.block
    token = block_start + tl.arange(0, V.block)[:, None]
    in_dim = column < V.dim.size
    new = (token >= start) & (token < stop)
    if codes is None:
        new &= (token < sink_tokens) | (token >= stop - window)  # Later tokens of this call would replace the others.
        slot = tl.where(token < sink_tokens, token, sink_tokens + (token - sink_tokens) % window)
    else:
        assert_page_layout(V)
        leftpad = -sink_tokens & (V.page_size - 1)
        slot = token + leftpad
    k_view = aligned(k, V.aligned)
    v_view = aligned(v, V.aligned)
    k_rows = address(k_view, row, head, token - start)
    new_k = tl.load(k_rows + column.to(tl.int64) * k_view.strides.dim, new & in_dim, 0)
    v_rows = address(v_view, row, head, token - start)
    new_v = tl.load(v_rows + column.to(tl.int64) * v_view.strides.dim, new & in_dim, 0)
    offset = (kv_row * slots + slot) * V.dim.size + column
    if page_frames is not None:
        page = (kv_row * slots + slot) // V.page_size
        frame = tl.load(page_frames + page, (token >= 0) & (token < stop), -1)
        pool_offset = (frame.to(tl.int64) * V.page_size + slot % V.page_size) * V.dim.size + column
    if evicted is not None:
        replaced = (token == start) & new & in_dim
        old_k = tl.load(keys + offset, replaced)
        old_v = tl.load(values + offset, replaced)

    # The row's last program to have read its length moves it on.
    tl.debug_barrier()
    if tl.atomic_add(arrivals + row, 1, sem="acq_rel", scope="gpu") == kv_heads * parts * SLICES - 1:
        tl.store(arrivals + row, 0)
        tl.store(lengths + row, stop)
    tl.store(overflowed + kv_row, 1, not fits)
    if evicted is not None:
        # `token * 0` gives the address the shape of the mask.
        backup = evicted + (2 * kv_row + token * 0) * V.dim.size + column
        tl.store(backup, old_k, replaced)
        tl.store(backup + V.dim.size, old_v, replaced)

    tl.store(keys + offset, new_k, new & in_dim)
    tl.store(values + offset, new_v, new & in_dim)
    if page_frames is not None:
        tl.store(pool_keys + pool_offset, new_k, new & (frame >= 0) & in_dim)
        tl.store(pool_values + pool_offset, new_v, new & (frame >= 0) & in_dim)

    if codes is not None:
        whole_pages_end = stop - ((stop - sink_tokens) & (V.page_size - 1))
        # A new page changes the ranges of its block, so the block's earlier keys are read back and coded again.
        if block_start >= sink_tokens and whole_pages_end > tl.where(
            tokens == 0, block_start, tl.maximum(start, block_start)
        ):
            old = token < start
            if page_frames is not None:
                new_k = tl.where(old, tl.load(pool_keys + pool_offset, old & (frame >= 0) & in_dim, 0), new_k)
                old &= frame < 0
            new_k = tl.where(old, tl.load(keys + offset, old & in_dim, 0), new_k)
            at = (kv_row * blocks + (block_start - sink_tokens) // V.block) * V.dim.size
            index_block(
                keys=new_k.to(tl.float32),
                in_whole_page=token < whole_pages_end,
                codes=codes + at * (V.block // 4),
                levels=levels + at * 2,
                column=column,
                V=V,
            )
