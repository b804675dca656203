"""The forward pass in equal shares, which balances a decoding batch whose lengths only the device knows.

Each sequence has a *cost*, in tiles: `V.lead` for starting on it, and then its tiles of keys. The costs are laid end to
end on a line, which is cut into `grid.splits` equal *shares*. A block takes one share of one KV head:

    sequences  |  0  |           1           | 2 |  3  |
    shares     |    0    |    1    |    2    |    3    |

Here block 0 finishes sequence 0 alone. Blocks 0 to 2 each save a split of sequence 1, and the last to do so merges.
Every block works out the line for itself. The KV heads are cut alike, so they read a page at about the same time.

A packed sequence may have more queries than the caller's maximum. It is then cut into *chunks* of that many, each of
which lies on the line with the whole sequence's cost.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.ptx import follow_previous_kernel, prefetch
from .blocks import Call, attend_tiles
from .geometry import KeyRange, key_range_of, rows_of
from .sequences import Batch, Sequence, part_of, sequence_at
from .softmax import finish
from .splits import Scratch, merge_if_last, save_split
from .tile_sources import Turns


class Work(NamedTuple):
    """A sequence, or one chunk of it, for one KV head."""

    sequence: Sequence
    num_rows: tl.tensor
    key_range: KeyRange
    cost: tl.tensor  # The cost of one chunk.


class Share(NamedTuple):
    """A block's part of the line, from `begin` to before `end`."""

    size: tl.tensor  # The length of a full share. The last ones may be shorter, or empty.
    begin: tl.tensor
    end: tl.tensor
    first_row: tl.tensor  # The batch row of the sequence in which the share begins.
    first_start: tl.tensor  # Where that sequence starts on the line.


@triton.jit
def by_shares(call: Call, V: tl.constexpr) -> None:
    """Attend over this block's share, one sequence or chunk after the other."""
    tl.static_assert(V.one_tile, "a chunk's rows must fit in one tile")
    tl.static_assert(V.merge_in_place, "the merging kernel does not know where the shares were cut")
    tl.static_assert(V.lead > 0, "a sequence without keys needs a cost, or no block would write its result")
    part = tl.program_id(0) // call.grid.kv_heads
    kv_head = tl.program_id(0) % call.grid.kv_heads
    if V.dependent_launch:
        prefetch_indices(call.batch, V)
    follow_previous_kernel(V)
    share = find_share(call, part, V)

    row = share.first_row
    start = share.first_start  # This is where the current chunk starts on the line.
    chunk = row * 0
    while start < share.end:
        work = work_of(call, row, V)
        cost = work.cost
        if call.batch.cu_seqlens_q is not None:
            chunks = count_chunks(call, work.sequence)
            if start + cost <= share.begin:  # The share begins in a later chunk.
                chunk = ((share.begin - start) // cost).to(tl.int32)
                start += chunk * cost
            work = chunk_at(call, work, chunk, V)
        rows = rows_of(work.sequence, kv_head, 0, work.num_rows, V.block_m, V)

        # These are the chunk's tiles of keys that lie within the share.
        first_tile = tl.maximum(share.begin - start - V.lead, 0)
        stop_tile = tl.minimum(share.end - start, cost) - V.lead
        if call.batch.cu_seqlens_q is not None:  # A chunk may see fewer keys than its sequence does.
            stop_tile = tl.minimum(stop_tile, tl.cdiv(work.key_range.slots, V.edge_n))
        turns = Turns(first=first_tile.to(tl.int32), stop=stop_tile.to(tl.int32), step=1)
        state = attend_tiles(call, work.sequence, kv_head, rows, work.key_range, turns, V)

        if start >= share.begin and start + cost <= share.end:
            finish(state, call.results, rows, V)
        else:
            # A block has two areas of scratch: the first for a chunk that it continues, and the second for one that
            # it starts. So split 0 lies in the second area of the block that starts the chunk, which is its `owner`,
            # and each later split in the first area of a following block.
            first_part = (start // share.size).to(tl.int32)
            area = call.grid.queries * V.group
            splits = ((start + cost - 1) // share.size).to(tl.int32) - first_part + 1
            owner = kv_head * call.grid.splits + first_part
            scratch = Scratch(
                partials=call.grid.partials,
                cells=call.grid.kv_heads * call.grid.splits * 2 * area,
                first=owner * 2 * area,
                per_row=1,
                per_split=2 * area,
                first_split_offset=area,
                splits=splits,
            )
            save_split(state, scratch, part - first_part, rows, V)
            merge_if_last(call.grid.counters + owner, scratch, call.results, work.sequence, kv_head, work.num_rows, V)

        start += cost
        if call.batch.cu_seqlens_q is not None:
            chunk = tl.where(chunk + 1 < chunks, chunk + 1, 0)
        row += (chunk == 0).to(tl.int32)


@triton.jit
def find_share(call: Call, part: tl.tensor, V: tl.constexpr) -> Share:
    """Return share number `part`. One pass over the batch measures the line, and a second finds the first sequence."""
    costs = costs_from(call, 0, V)
    scanned = tl.sum(costs)
    total = scanned
    longest = costs.to(tl.float32)
    if not V.one_scan:
        for first in tl.range(V.scan, call.batch.size, V.scan, num_stages=1):
            more_costs = costs_from(call, first, V)
            total += tl.sum(more_costs)
            longest = tl.maximum(longest, more_costs.to(tl.float32))
    # One block merges all the splits of a sequence. With shorter shares than this, that would outlast the reading.
    balanced = tl.sqrt(tl.max(longest) * V.merge_cost).to(tl.int32)
    size = tl.maximum(tl.cdiv(total, call.grid.splits), tl.maximum(balanced, V.lead + 1))
    begin = part * size
    end = tl.minimum(part * size + size, total)

    row, start = ended_by(costs, begin)
    if not V.one_scan:
        for first in tl.range(V.scan, call.batch.size, V.scan, num_stages=1):
            costs = costs_from(call, first, V)
            more_rows, more_cost = ended_by(costs, begin - scanned)
            row += more_rows
            start += more_cost
            scanned += tl.sum(costs)
    return Share(size=size, begin=begin, end=end, first_row=row, first_start=start)


@triton.jit
def costs_from(call: Call, first: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the costs of `V.scan` sequences from `first` on, with all their chunks. Past the batch they are 0."""
    row = first + tl.arange(0, V.scan)
    work = work_of(call, tl.minimum(row, call.batch.size - 1), V)
    cost = work.cost
    if call.batch.cu_seqlens_q is not None:
        cost *= count_chunks(call, work.sequence)
    return tl.where(row < call.batch.size, cost, 0)


@triton.jit
def ended_by(costs: tl.tensor, position: tl.tensor) -> tl.tuple:
    """Return how many of these sequences end by `position`, and the sum of their costs."""
    done = tl.cumsum(costs) <= position
    return tl.sum(done.to(tl.int32)), tl.sum(tl.where(done, costs, 0))


@triton.jit
def work_of(call: Call, row: tl.tensor, V: tl.constexpr) -> Work:
    """Return the work of a whole sequence. `row` may be a vector."""
    sequence = sequence_at(call.batch, row, V)
    if call.batch.cu_seqlens_q is not None:
        sequence = part_of(sequence, 0, tl.where(sequence.queries <= call.grid.most_queries, sequence.queries, 0))
    num_rows = sequence.queries * V.group
    key_range = key_range_of(sequence, row * 0, num_rows, call.mask, V)
    tiles = tl.where(num_rows > 0, tl.cdiv(key_range.slots, V.edge_n), 0)
    return Work(sequence=sequence, num_rows=num_rows, key_range=key_range, cost=tiles.to(tl.int64) + V.lead)


@triton.jit
def count_chunks(call: Call, sequence: Sequence) -> tl.tensor:
    return tl.maximum(tl.cdiv(sequence.queries, call.grid.queries), 1)


@triton.jit
def chunk_at(call: Call, work: Work, chunk: tl.tensor, V: tl.constexpr) -> Work:
    """Return one chunk of a sequence's work, as a sequence of its own."""
    skipped = chunk * call.grid.queries
    queries = tl.minimum(work.sequence.queries - skipped, call.grid.queries)
    sequence = part_of(work.sequence, skipped, queries)
    num_rows = queries * V.group
    key_range = key_range_of(sequence, chunk * 0, num_rows, call.mask, V)
    return Work(sequence=sequence, num_rows=num_rows, key_range=key_range, cost=work.cost)


@triton.jit
def prefetch_indices(batch: Batch, V: tl.constexpr) -> None:
    """Prefetch the lengths and the block table. A block must read one and then the other before it can ask for keys."""
    row = tl.arange(0, V.scan).to(tl.int64)
    if batch.kv_lengths is not None:
        prefetch(batch.kv_lengths + row * batch.lengths_stride, row < batch.size)
    if batch.block_table is not None:
        prefetch(batch.block_table + row * batch.table_stride, (row < batch.cache_batch) & (batch.keys > 0))
