"""Handing states from the blocks that split a row's keys to the block that merges them.

The scratch holds fp32 `acc[rows, splits, head_dim]`, then `top[rows, splits]` and `total[rows, splits]`. The last two
stay apart because their sum, the lse, is too coarse to weigh splits by when scores are large.
"""

import triton
import triton.language as tl

from .memory import follow_previous_kernel
from .numerics import LOG2E, NEG_INF, finite_or_zero
from .softmax import empty_state, finish


@triton.jit
def save_split(
    state: tl.tuple, scratch: tl.tuple, split: tl.tensor, row: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> None:
    acc, top, total = state
    partials, rows, splits = scratch
    cell, column = row.to(tl.int32) * splits + split, tl.arange(0, V.block_d)
    tl.store(partials + cell[:, None] * V.head_dim + column, acc, live[:, None] & (column < V.head_dim))
    tl.store(partials + rows * splits * V.head_dim + cell, top, live)
    tl.store(partials + rows * splits * (V.head_dim + 1) + cell, total, live)


@triton.jit
def arrives_last(counter: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Publish this block's stores. The block that counts last sees everyone's."""
    tl.debug_barrier()
    return tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == splits - 1


@triton.jit
def merge_splits(scratch: tl.tuple, results: tl.tuple, first_row: tl.tensor, count: tl.tensor, V: tl.constexpr) -> None:
    """Merge `count` rows, always in the order of their splits, so that the bits do not depend on timing."""
    partials, rows, splits = scratch
    unit = results[6]
    row, column = first_row + tl.arange(0, V.merge_rows), tl.arange(0, V.block_d)
    live = row < first_row + count
    acc, top, total = empty_state(V.merge_rows, V.block_d)
    for first in tl.range(0, splits, V.merge_splits, num_stages=1):
        split = first + tl.arange(0, V.merge_splits)
        cell, saved = row[:, None] * splits + split, live[:, None] & (split < splits)
        # ".cg" reads past the L1, which other blocks' stores do not update.
        wanted = saved[:, :, None] & (column < V.head_dim)
        accs = tl.load(partials + cell[:, :, None] * V.head_dim + column, wanted, 0.0, cache_modifier=".cg")
        tops = tl.load(partials + rows * splits * V.head_dim + cell, saved, NEG_INF, cache_modifier=".cg")
        totals = tl.load(partials + rows * splits * (V.head_dim + 1) + cell, saved, 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(tops, 1))
        base = finite_or_zero(new_top)
        decay = tl.exp2((top - base) * (unit * LOG2E))
        weights = tl.exp2((tops - base[:, None]) * (unit * LOG2E))
        acc = acc * decay[:, None] + tl.sum(accs * weights[:, :, None], 1)
        total = total * decay + tl.sum(totals * weights, 1)
        top = new_top
    finish((acc, top, total), results, row, live, V)


@triton.jit(do_not_specialize=["sinks", "sinks_stride", "heads", "queries", "rows", "splits"])
def hydra_merge_splits(
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    sinks_stride: tl.int64,
    heads: tl.int32,
    queries: tl.int32,
    rows: tl.int32,
    splits: tl.int32,
    unit: tl.float32,
    V: tl.constexpr,
) -> None:
    """The merge as a kernel of its own, for states that are too many for one block per KV head."""
    follow_previous_kernel(V)
    first_row = tl.program_id(0) * V.merge_rows
    results = out, lse, sinks, sinks_stride, heads, queries, unit
    merge_splits((partials, rows, splits), results, first_row, rows - first_row, V)
