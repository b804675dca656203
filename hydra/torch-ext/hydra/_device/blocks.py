"""A block's work in the forward pass, and its division by a fixed grid. `shares` and `listed` have the others."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.ptx import follow_previous_kernel
from .e4m3 import Scale, fit_fp16, scale_at
from .geometry import KeyRange, Mask, Rows, key_at, key_range_of, locate, rows_of
from .memory import View, address, load_rows, prefetch_rows
from .scores import Scoring, with_dropout_factor
from .sequences import Batch, Lost, Sequence, nan_if_lost, sequence_at, spoil_if_overlong
from .softmax import Operands, Results, SoftmaxState, attend_tile, empty_state, finish
from .splits import Scratch, merge_if_last, save_split
from .tile_sources import Sweep, Turns, sweep_keys
from .tiles import Source


class Grid(NamedTuple):
    """How the blocks divide the work, and the scratch memory through which splits merge."""

    kv_heads: tl.tensor
    queries: tl.tensor  # The most that a block takes at once, when blocks take shares.
    most_queries: tl.tensor  # Shares leave out a packed sequence that has more. It is None unless the batch is packed.
    splits: tl.tensor
    partials: tl.tensor
    counters: tl.tensor


class Call(NamedTuple):
    """The forward kernel's arguments."""

    q: View
    k: Source
    v: Source
    k_scale: Scale  # It includes the scores' `prescale`.
    v_scale: Scale
    batch: Batch
    mask: Mask
    scoring: Scoring
    results: Results
    lost: Lost
    grid: Grid  # It is a `WorkList` if the kernel is compiled for one.


@triton.jit
def attend_tiles(
    call: Call, sequence: Sequence, kv_head: tl.tensor, rows: Rows, key_range: KeyRange, turns: Turns, V: tl.constexpr
) -> SoftmaxState:
    """Return the rows' softmax state over this block's tiles of keys."""
    q = load_rows(call.q, address(call.q, rows.outer, rows.head, rows.token), rows.live, V.qk)
    prescale = scale_at(call.k_scale, sequence.row, kv_head)
    if V.fp8 and q.dtype == tl.bfloat16:
        q, restore = fit_fp16(q)
        prescale = prescale * restore
    state = empty_state(V.block_m, V.v.tile)
    if V.paired:  # The queries and the sums are then two tiles each, of the even dims and of the odd ones.
        q = tl.split(q.reshape(V.block_m, V.qk.tile // 2, 2))
        half = tl.zeros((V.block_m, V.v.tile // 2), tl.float32)
        state = SoftmaxState((half, half), state.row_max, state.row_sum)
    operands = Operands(q=q, k=call.k, v=call.v, prescale=prescale, scoring=call.scoring)
    if V.late_sum:
        state = SoftmaxState(state.acc, state.row_max, row_sum=tl.zeros((V.block_m, V.edge_n), tl.float32))
    if call.lost.flags is not None:  # Loading these first hides their latency.
        spoiled = nan_if_lost(call.lost, sequence.row, rows.token, rows.live)
    sweep = Sweep(
        batch=call.batch,
        sequence=sequence,
        kv_head=kv_head,
        rows=rows,
        key_range=key_range,
        mask=call.mask,
        attn_mask=call.scoring.attn_mask,
        turns=turns,
    )
    acc, row_max, row_sum = sweep_keys(attend_tile, state, operands, sweep, V)
    if V.late_sum:
        row_sum = tl.sum(row_sum, 1)
    if V.paired:
        acc = tl.interleave(acc[0], acc[1])
    if V.fp8:
        acc *= scale_at(call.v_scale, sequence.row, kv_head)
    if call.lost.flags is not None:
        row_sum += spoiled
    return SoftmaxState(with_dropout_factor(acc, call.scoring), row_max, spoil_if_overlong(row_sum, sequence, V))


@triton.jit
def by_grid(call: Call, V: tl.constexpr) -> None:
    """Attend with one tile of rows, over one split of the keys that they see."""
    if V.fixed_split:
        tl.static_assert(V.merge_in_place, "the merging kernel does not know each sequence's number of splits")
    if V.prefetch:
        tl.static_assert(V.page_size == 0, "the prefetch does not read the block table")
    block = tl.program_id(0)
    item = block
    split = 0
    splits = 1
    if V.split:
        item = block // call.grid.splits
        split = block % call.grid.splits
        splits = call.grid.splits

    # A block waits for the previous kernel as late as it can: before its first load.
    if V.indirect:
        follow_previous_kernel(V)
    row, kv_head, tile = locate(item, call.batch, call.grid.kv_heads, V)
    sequence = sequence_at(call.batch, row, V)
    num_rows = sequence.queries * V.group
    first = tile * V.block_m
    key_range = key_range_of(sequence, first, tl.minimum(first + V.block_m, num_rows), call.mask, V)
    if V.fixed_split:  # The splits follow from the sequence's own length, so the batch cannot change its result.
        splits = tl.minimum(tl.maximum(tl.cdiv(key_range.slots, V.fixed_split), 1), splits)
        if split >= splits:
            return
    if call.batch.cu_seqlens_q is not None:
        if first < 0 or first >= num_rows:
            return

    rows = rows_of(sequence, kv_head, first, num_rows, V.block_m, V)
    if V.prefetch:
        if V.q_aligned:
            prefetch_rows(address(call.q, rows.outer, rows.head, rows.token), rows.live, V.qk)
        slot = split * V.edge_n + tl.arange(0, V.edge_n)
        token = sequence.first_key + key_at(slot, key_range, call.mask, V)
        prefetch_rows(address(call.k.view, sequence.cache_row, kv_head, token), slot < key_range.slots, V.qk)
        prefetch_rows(address(call.v.view, sequence.cache_row, kv_head, token), slot < key_range.slots, V.v)
    if not V.indirect:
        follow_previous_kernel(V)
    turns = Turns(first=split, stop=tl.cdiv(key_range.slots, V.edge_n), step=splits)
    state = attend_tiles(call, sequence, kv_head, rows, key_range, turns, V)

    if not V.split or splits == 1:
        finish(state, call.results, rows, V)
    else:
        stream = row * call.grid.kv_heads + kv_head
        stream_cells = num_rows * call.grid.splits
        if V.fixed_split:  # The plan sets no limit on this scratch, so its offsets may need 64 bits.
            stream_cells = stream_cells.to(tl.int64)
        scratch = Scratch(
            partials=call.grid.partials,
            cells=call.batch.size * call.grid.kv_heads * stream_cells,
            first=stream * stream_cells,
            per_row=call.grid.splits,
            per_split=1,
            first_split_offset=0,
            splits=splits,
        )
        save_split(state, scratch, split, rows, V)
        if V.merge_in_place:
            merge_if_last(call.grid.counters + stream, scratch, call.results, sequence, kv_head, num_rows, V)
