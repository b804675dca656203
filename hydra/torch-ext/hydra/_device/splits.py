"""Handing states from the blocks that split a row's keys to the block that merges them.

A *cell* holds the state of one row over one split. The scratch has fp32 `acc[cells, head_dim]`, then `row_max[cells]`
and `row_sum[cells]`. The last two stay apart because the lse is too coarse to weigh splits by when scores are large.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import LOG2E, NEG_INF, finite_or_zero
from .._common.device.ptx import follow_previous_kernel
from .geometry import Rows, rows_of
from .memory import inside
from .sequences import Sequence
from .softmax import Results, SoftmaxState, empty_state, finish


class Scratch(NamedTuple):
    """Where the cells of one sequence and KV head lie. See `cell_of`."""

    partials: tl.tensor
    cells: tl.tensor  # The number of cells in all of `partials`.
    first: tl.tensor
    per_row: tl.tensor
    per_split: tl.tensor
    first_split_offset: tl.tensor  # Split 0 lies this far from `first`.
    splits: tl.tensor


@triton.jit
def cell_of(scratch: Scratch, row: tl.tensor, split: tl.tensor) -> tl.tensor:
    row_start = scratch.first + row * scratch.per_row
    return row_start + tl.where(split == 0, scratch.first_split_offset, split * scratch.per_split)


@triton.jit
def save_split(state: SoftmaxState, scratch: Scratch, split: tl.tensor, rows: Rows, V: tl.constexpr) -> None:
    acc, row_max, row_sum = state
    cell = cell_of(scratch, rows.number, split)
    tl.store(scratch.partials + cell[:, None] * V.v.size + tl.arange(0, V.v.tile), acc, inside(rows.live, V.v))
    save_summaries(row_max, row_sum, scratch, cell, rows.live, V)


@triton.jit
def save_summaries(
    row_max: tl.tensor, row_sum: tl.tensor, scratch: Scratch, cell: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> None:
    tl.store(scratch.partials + scratch.cells * V.v.size + cell, row_max, live)
    tl.store(scratch.partials + scratch.cells * (V.v.size + 1) + cell, row_sum, live)


@triton.jit
def merge_if_last(
    counter: tl.tensor,
    scratch: Scratch,
    results: Results,
    sequence: Sequence,
    kv_head: tl.tensor,
    num_rows: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Publish this block's stores. The block that counts last sees everyone's, and merges the rows."""
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == scratch.splits - 1:
        tl.store(counter, 0)  # The next launch expects to find 0.
        for first in tl.range(0, V.merge_rounds * V.merge_rows, V.merge_rows, num_stages=1):
            merge_splits(scratch, results, rows_of(sequence, kv_head, first, num_rows, V.merge_rows, V), V)


@triton.jit
def merge_splits(scratch: Scratch, results: Results, rows: Rows, V: tl.constexpr) -> None:
    """Merge the rows' splits and write their results. The order is fixed, so the bits do not depend on timing."""
    partials = scratch.partials
    column = tl.arange(0, V.v.tile)
    acc, row_max, row_sum = empty_state(V.merge_rows, V.v.tile)
    for first in tl.range(0, scratch.splits, V.merge_splits, num_stages=1):
        split = first + tl.arange(0, V.merge_splits)
        cell = cell_of(scratch, rows.number[:, None], split)
        saved = rows.live[:, None] & (split < scratch.splits)
        wanted = saved[:, :, None] & (column < V.v.size)
        # ".cg" reads past the L1, which other blocks' stores do not update.
        accs = tl.load(partials + cell[:, :, None] * V.v.size + column, wanted, 0.0, cache_modifier=".cg")
        maxes = tl.load(partials + scratch.cells * V.v.size + cell, saved, NEG_INF, cache_modifier=".cg")
        sums = tl.load(partials + scratch.cells * (V.v.size + 1) + cell, saved, 0.0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, tl.max(maxes, 1))
        base = finite_or_zero(new_max)
        rescale = tl.exp2((row_max - base) * (results.score_scale * LOG2E))
        weights = tl.exp2((maxes - base[:, None]) * (results.score_scale * LOG2E))
        acc = acc * rescale[:, None] + tl.sum(accs * weights[:, :, None], 1)
        row_sum = row_sum * rescale + tl.sum(sums * weights, 1)
        row_max = new_max
    finish(SoftmaxState(acc, row_max, row_sum), results, rows, V)


@triton.jit
def hydra_merge_splits(
    results: Results,
    partials: tl.tensor,
    size: tl.tensor,
    kv_heads: tl.tensor,
    splits: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Merge in a kernel of its own, when the states are too many for one block. A block takes `V.merge_rows` rows."""
    follow_previous_kernel(V)
    num_rows = results.shape.tokens * V.group
    blocks = tl.cdiv(num_rows, V.merge_rows)
    stream = tl.program_id(0) // blocks
    number = tl.program_id(0) % blocks * V.merge_rows + tl.arange(0, V.merge_rows)
    head = stream % kv_heads * V.group + number % V.group
    rows = Rows(number=number, outer=stream // kv_heads, head=head, token=number // V.group, live=number < num_rows)
    scratch = Scratch(
        partials=partials,
        cells=size * kv_heads * num_rows * splits,
        first=stream * num_rows * splits,
        per_row=splits,
        per_split=1,
        first_split_offset=0,
        splits=splits,
    )
    merge_splits(scratch, results, rows, V)
