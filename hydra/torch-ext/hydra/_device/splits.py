"""Handing states from the blocks that split a row's keys to the block that merges them.

The scratch holds fp32 `acc[cells, head_dim]`, then `top[cells]` and `total[cells]`. The last two stay apart because
their sum, the lse, is too coarse to weigh splits by when scores are large.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import LOG2E, NEG_INF, finite_or_zero
from .._common.device.ptx import follow_previous_kernel
from .geometry import Rows, rows_of
from .memory import inside
from .sequences import Sequence
from .softmax import Results, empty_state, finish


class Scratch(NamedTuple):
    """The part that belongs to one sequence and KV head."""

    partials: tl.tensor
    cells: tl.tensor
    first: tl.tensor
    per_row: tl.tensor
    per_split: tl.tensor
    shift: tl.tensor  # of split 0
    splits: tl.tensor


@triton.jit
def cell_of(scratch: Scratch, row: tl.tensor, split: tl.tensor) -> tl.tensor:
    return scratch.first + row * scratch.per_row + tl.where(split == 0, scratch.shift, split * scratch.per_split)


@triton.jit
def save_split(state: tl.tuple, scratch: Scratch, split: tl.tensor, rows: Rows, V: tl.constexpr) -> None:
    acc, top, total = state
    cell = cell_of(scratch, rows.number, split)
    tl.store(scratch.partials + cell[:, None] * V.v.size + tl.arange(0, V.v.tile), acc, inside(rows.live, V.v))
    tl.store(scratch.partials + scratch.cells * V.v.size + cell, top, rows.live)
    tl.store(scratch.partials + scratch.cells * (V.v.size + 1) + cell, total, rows.live)


@triton.jit
def merge_if_last(
    counter: tl.tensor, scratch: Scratch, results: Results, sequence: Sequence, kv_head: tl.tensor, count: tl.tensor,
    V: tl.constexpr,
) -> None:  # fmt: skip
    """Publish this block's stores. The block that counts last sees everyone's, and merges the `count` rows."""
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == scratch.splits - 1:
        tl.store(counter, 0)  # as the next launch expects it
        for first in tl.range(0, V.merge_rounds * V.merge_rows, V.merge_rows, num_stages=1):
            merge_splits(scratch, results, rows_of(sequence, kv_head, first, count, V.merge_rows, V), V)


@triton.jit
def merge_splits(scratch: Scratch, results: Results, rows: Rows, V: tl.constexpr) -> None:
    """Always in the order of the splits, so that the bits do not depend on timing."""
    partials, column = scratch.partials, tl.arange(0, V.v.tile)
    acc, top, total = empty_state(V.merge_rows, V.v.tile)
    for first in tl.range(0, scratch.splits, V.merge_splits, num_stages=1):
        split = first + tl.arange(0, V.merge_splits)
        cell, saved = cell_of(scratch, rows.number[:, None], split), rows.live[:, None] & (split < scratch.splits)
        # ".cg" reads past the L1, which other blocks' stores do not update.
        wanted = saved[:, :, None] & (column < V.v.size)
        accs = tl.load(partials + cell[:, :, None] * V.v.size + column, wanted, 0.0, cache_modifier=".cg")
        tops = tl.load(partials + scratch.cells * V.v.size + cell, saved, NEG_INF, cache_modifier=".cg")
        totals = tl.load(partials + scratch.cells * (V.v.size + 1) + cell, saved, 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(tops, 1))
        base = finite_or_zero(new_top)
        decay = tl.exp2((top - base) * (results.score_scale * LOG2E))
        weights = tl.exp2((tops - base[:, None]) * (results.score_scale * LOG2E))
        acc = acc * decay[:, None] + tl.sum(accs * weights[:, :, None], 1)
        total = total * decay + tl.sum(totals * weights, 1)
        top = new_top
    finish((acc, top, total), results, rows, V)


@triton.jit
def hydra_merge_splits(
    results: Results,
    partials: tl.tensor,
    size: tl.tensor,
    kv_heads: tl.tensor,
    splits: tl.tensor,
    V: tl.constexpr,
) -> None:
    """The merge as a kernel of its own, for states that are too many for one block."""
    follow_previous_kernel(V)
    count = results.shape.tokens * V.group
    blocks = tl.cdiv(count, V.merge_rows)
    stream, number = tl.program_id(0) // blocks, tl.program_id(0) % blocks * V.merge_rows + tl.arange(0, V.merge_rows)
    head = stream % kv_heads * V.group + number % V.group
    rows = Rows(number, stream // kv_heads, head, number // V.group, number < count)
    scratch = Scratch(partials, size * kv_heads * count * splits, stream * count * splits, splits, 1, 0, splits)
    merge_splits(scratch, results, rows, V)
