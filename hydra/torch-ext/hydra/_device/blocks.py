"""How blocks divide the forward pass: by a fixed grid, or in equal shares of the lengths on the device."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.ptx import follow_previous_kernel, prefetch
from .e4m3 import Scale, fit_fp16, scale_at
from .geometry import Mask, Reach, Rows, key_at, locate, reach_of, rows_of
from .memory import View, address, load_rows, prefetch_rows
from .scores import Scoring
from .sequences import Batch, Lost, Sequence, sequence_at, spoiler
from .softmax import Operands, Results, absorb, empty_state, finish
from .splits import Scratch, merge_if_last, save_split
from .tile_sources import Sweep, Turns, sweep_keys
from .tiles import Source


class Grid(NamedTuple):
    """How the blocks divide the work, and the scratch memory through which splits merge."""

    kv_heads: tl.tensor
    queries: tl.tensor  # The most that a block takes at once, when blocks take shares.
    splits: tl.tensor
    partials: tl.tensor
    counters: tl.tensor


class Call(NamedTuple):
    q: View
    k: Source
    v: Source
    k_scale: Scale  # with the scores' gain
    v_scale: Scale
    batch: Batch
    mask: Mask
    results: Results
    lost: Lost
    grid: Grid


@triton.jit
def attend(
    call: Call, sequence: Sequence, kv_head: tl.tensor, rows: Rows, reach: Reach, turns: Turns, V: tl.constexpr
) -> tl.tuple:
    """The rows' state over this block's tiles of keys."""
    q = load_rows(call.q, address(call.q, rows.outer, rows.head, rows.token), rows.live, V.qk)
    prescale = scale_at(call.k_scale, sequence.row, kv_head)
    if V.fp8 and q.dtype == tl.bfloat16:
        q, restore = fit_fp16(q)
        prescale = prescale * restore
    operands = Operands(q=q, k=call.k, v=call.v, scoring=Scoring(prescale, call.results.score_scale))
    state = empty_state(V.block_m, V.v.tile)
    if call.lost.flags is not None:  # Loading these first hides their latency.
        spoiled = spoiler(call.lost, sequence.row, rows.token, rows.live)
    sweep = Sweep(
        batch=call.batch,
        sequence=sequence,
        kv_head=kv_head,
        rows=rows,
        reach=reach,
        mask=call.mask,
        turns=turns,
    )
    acc, top, total = sweep_keys(absorb, state, operands, sweep, V)
    if V.fp8:
        acc *= scale_at(call.v_scale, sequence.row, kv_head)
    if call.lost.flags is not None:
        total += spoiled
    return acc, top, total


@triton.jit
def by_grid(call: Call, V: tl.constexpr) -> None:
    """A block takes one tile of rows over one split of the keys that they see."""
    item, split, splits = tl.program_id(0), 0, 1
    if V.split:
        item, split, splits = item // call.grid.splits, item % call.grid.splits, call.grid.splits
    if V.indirect:
        follow_previous_kernel(V)
    row, kv_head, tile = locate(item, call.batch, call.grid.kv_heads, V)
    sequence = sequence_at(call.batch, row, V)
    count, first = sequence.queries * V.group, tile * V.block_m
    reach = reach_of(sequence, first, tl.minimum(first + V.block_m, count), call.mask, V)
    if V.fixed_split:  # by the row's own length alone
        splits = tl.minimum(tl.maximum(tl.cdiv(reach.slots, V.fixed_split), 1), splits)
        if split >= splits:
            return
    if call.batch.cu_seqlens_q is not None:
        if first < 0 or first >= count:
            return

    rows = rows_of(sequence, kv_head, first, count, V.block_m, V)
    if V.prefetch:
        if V.q_aligned:
            prefetch_rows(address(call.q, rows.outer, rows.head, rows.token), rows.live, V.qk)
        slot = split * V.edge_n + tl.arange(0, V.edge_n)
        token = sequence.first_key + key_at(slot, reach, call.mask, V)
        prefetch_rows(address(call.k.view, sequence.cache_row, kv_head, token), slot < reach.slots, V.qk)
        prefetch_rows(address(call.v.view, sequence.cache_row, kv_head, token), slot < reach.slots, V.v)
    if not V.indirect:
        follow_previous_kernel(V)
    state = attend(call, sequence, kv_head, rows, reach, Turns(split, tl.cdiv(reach.slots, V.edge_n), splits), V)

    if not V.split or splits == 1:
        finish(state, call.results, rows, V)
    else:
        stream, cells = row * call.grid.kv_heads + kv_head, count * call.grid.splits
        if V.fixed_split:  # Its scratch has no limit.
            cells = cells.to(tl.int64)
        all_cells = call.batch.size * call.grid.kv_heads * cells
        scratch = Scratch(call.grid.partials, all_cells, stream * cells, call.grid.splits, 1, 0, splits)
        save_split(state, scratch, split, rows, V)
        if V.merge_in_place:
            merge_if_last(call.grid.counters + stream, scratch, call.results, sequence, kv_head, count, V)


@triton.jit
def work_of(call: Call, row: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """A sequence, its number of rows, their reach, and a chunk's cost in tiles of keys. Starting one costs `V.lead`."""
    sequence = sequence_at(call.batch, row, V)
    count = sequence.queries * V.group
    reach = reach_of(sequence, row * 0, count, call.mask, V)
    return sequence, count, reach, tl.where(count > 0, tl.cdiv(reach.slots, V.edge_n), 0).to(tl.int64) + V.lead


@triton.jit
def chunks_of(call: Call, sequence: Sequence) -> tl.tensor:
    """A packed sequence may have more queries than the caller's maximum. It is then cut into chunks of that many."""
    return tl.maximum(tl.cdiv(sequence.queries, call.grid.queries), 1)


@triton.jit
def chunk_at(call: Call, whole: Sequence, chunk: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """A chunk as a sequence of its own, its number of rows, and their reach."""
    skipped = chunk * call.grid.queries
    queries = tl.minimum(whole.queries - skipped, call.grid.queries)
    sequence = Sequence(
        whole.row, whole.outer, whole.first_query + skipped, queries,
        whole.cache_row, whole.first_key, whole.length, whole.origin + skipped,
    )  # fmt: skip
    return sequence, queries * V.group, reach_of(sequence, chunk * 0, queries * V.group, call.mask, V)


@triton.jit
def costs_from(call: Call, first: tl.tensor, V: tl.constexpr) -> tl.tensor:
    row = first + tl.arange(0, V.scan)
    sequence, _, _, cost = work_of(call, tl.minimum(row, call.batch.size - 1), V)
    if call.batch.cu_seqlens_q is not None:
        cost *= chunks_of(call, sequence)
    return tl.where(row < call.batch.size, cost, 0)


@triton.jit
def finished(costs: tl.tensor, position: tl.tensor) -> tl.tuple:
    """How many of these sequences end by `position`, and their cost."""
    done = tl.cumsum(costs) <= position
    return tl.sum(done.to(tl.int32)), tl.sum(tl.where(done, costs, 0))


@triton.jit
def prefetch_indices(batch: Batch, V: tl.constexpr) -> None:
    """A block cannot ask for its first keys until it has read these, one after the other."""
    row = tl.arange(0, V.scan).to(tl.int64)
    if batch.kv_lengths is not None:
        prefetch(batch.kv_lengths + row * batch.lengths_stride, row < batch.size)
    if batch.block_table is not None:
        prefetch(batch.block_table + row * batch.table_stride, (row < batch.cache_batch) & (batch.keys > 0))


@triton.jit
def by_shares(call: Call, V: tl.constexpr) -> None:
    """The sequences' tiles of keys are laid end to end, and cut into `splits` equal shares for each KV head.

    Every block works that out for itself. The KV heads are cut alike, so they read a page at about the same time.
    """
    part, kv_head = tl.program_id(0) // call.grid.kv_heads, tl.program_id(0) % call.grid.kv_heads
    if V.dependent_launch:
        prefetch_indices(call.batch, V)
    follow_previous_kernel(V)
    costs = costs_from(call, 0, V)
    seen = tl.sum(costs)
    total = seen
    if not V.one_scan:
        for first in tl.range(V.scan, call.batch.size, V.scan, num_stages=1):
            total += tl.sum(costs_from(call, first, V))
    share = tl.maximum(tl.cdiv(total, call.grid.splits), V.lead + 1)
    begin, end = part * share, tl.minimum(part * share + share, total)

    row, start = finished(costs, begin)
    if not V.one_scan:
        for first in tl.range(V.scan, call.batch.size, V.scan, num_stages=1):
            costs = costs_from(call, first, V)
            more_rows, more_cost = finished(costs, begin - seen)
            row, start, seen = row + more_rows, start + more_cost, seen + tl.sum(costs)

    chunk = row * 0
    while start < end:
        sequence, count, reach, cost = work_of(call, row, V)
        if call.batch.cu_seqlens_q is not None:
            chunks = chunks_of(call, sequence)
            if start + cost <= begin:  # The share begins in a later chunk.
                chunk = ((begin - start) // cost).to(tl.int32)
                start += chunk * cost
            sequence, count, reach = chunk_at(call, sequence, chunk, V)
        rows = rows_of(sequence, kv_head, 0, count, V.block_m, V)
        low, high = tl.maximum(begin - start - V.lead, 0), tl.minimum(end - start, cost) - V.lead
        if call.batch.cu_seqlens_q is not None:  # A chunk may see fewer keys than its sequence does.
            high = tl.minimum(high, tl.cdiv(reach.slots, V.edge_n))
        state = attend(call, sequence, kv_head, rows, reach, Turns(low.to(tl.int32), high.to(tl.int32), 1), V)
        if start >= begin and start + cost <= end:
            finish(state, call.results, rows, V)
        else:
            # A block has two slots of scratch: for a sequence that it continues, and for one that it starts.
            first_part, slot = (start // share).to(tl.int32), call.grid.queries * V.group
            pieces = ((start + cost - 1) // share).to(tl.int32) - first_part + 1
            owner, cells = kv_head * call.grid.splits + first_part, call.grid.kv_heads * call.grid.splits * 2 * slot
            scratch = Scratch(call.grid.partials, cells, owner * 2 * slot, 1, 2 * slot, slot, pieces)
            save_split(state, scratch, part - first_part, rows, V)
            merge_if_last(call.grid.counters + owner, scratch, call.results, sequence, kv_head, count, V)
        start += cost
        if call.batch.cu_seqlens_q is not None:
            chunk = tl.where(chunk + 1 < chunks, chunk + 1, 0)
        row += (chunk == 0).to(tl.int32)
