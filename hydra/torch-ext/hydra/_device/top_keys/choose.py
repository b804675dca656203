"""From a row of ranks to the list of its best keys, exactly and with no sorting or atomics.

A block can hold `V.capacity` *candidates* in its registers, among which it finds the exact cutoff. A longer row is read
twice: for a first cutoff that spares few keys but all of the best, and to *mark* those keys with a bit each.
If too many are marked, as when they tie, the block narrows the cutoff by reading the row again and again.

With few rows, one block for each would read them slowly. Two more kernels then do both readings with many blocks.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._common.device.numerics import INTERPRETED
from ..._common.device.ptx import follow_previous_kernel
from ..resident.choose import above_or_tied
from ..sequences import remainder
from .cutoffs import bisect, column_maxima, first_cutoff, narrow_cutoff, passes
from .job import ABSENT, HIGHEST, LOWEST, TILE, Pass, entry_at, query_at, range_of, tiles_of


class Row(NamedTuple):
    """A query, and the parts of its row of the scratch memory."""

    sequence: tl.tensor
    query: tl.tensor
    first_key: tl.tensor  # The position of its first rank.
    length: tl.tensor  # The number of its ranks.
    ranks: tl.tensor
    marks: tl.tensor
    candidates: tl.tensor  # Before they are listed, this has the columns' maxima.


@triton.jit
def row_at(job: Pass, number: tl.tensor, members: tl.tensor, V: tl.constexpr) -> Row:
    sequence, query = query_at(job, number // members, members)
    query += number % members
    first, end = tiles_of(*range_of(job, sequence, query, number >= 0))
    length = (end - first) * TILE
    ranks = job.scratch + number * job.pitch
    return Row(sequence, query, first * TILE, length, ranks, ranks + length, ranks + job.pitch - V.capacity)


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.sum((words[:, None] >> tl.arange(0, 32)[None, :]) & 1, 1)
    else:
        return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], tl.int32, is_pure=True, pack=1)


@triton.jit
def scatter(pointers: tl.tensor, words: tl.tensor, wanted: tl.tensor) -> None:
    """Store from the threads that have these words. `tl.store` would first deal them out through shared memory."""
    if INTERPRETED:
        tl.store(pointers, words, wanted)
    else:
        tl.inline_asm_elementwise(
            "{ .reg .pred wanted; setp.ne.s32 wanted, $3, 0; @wanted st.global.b32 [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r,r",
            [pointers.to(tl.int64), words, wanted.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def mark(
    row: Row, cutoff: tl.tensor, first_tie: tl.tensor, first: tl.tensor, step: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Write a bit for each key, in runs of `SIZE` keys that begin at `first` and lie `step` apart."""
    byte = tl.arange(0, SIZE // 8)
    bit = tl.arange(0, 8)[None, :]
    index = byte[:, None] * 8 + bit
    marks = row.marks.to(tl.pointer_type(tl.uint8))
    for start in tl.range(first, row.length, step, num_stages=1):
        ranks = tl.load(row.ranks + start + index, index < row.length - start, ABSENT)
        bits = tl.sum(tl.where(passes(ranks, start + index, cutoff, first_tie), 1 << bit, 0), 1)
        tl.store(marks + start // 8 + byte, bits.to(tl.uint8), byte < (row.length - start) // 8)


@triton.jit
def list_marked(row: Row, out: tl.tensor, room: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Write the indices of the first `room` marked keys, and return how many are marked."""
    tl.debug_barrier()
    found = row.length * 0
    for start in tl.range(0, row.length // 32, V.words, num_stages=1):
        word = start + tl.arange(0, V.words)
        bits = tl.load(row.marks + word, word < row.length // 32, 0)
        marked = count_bits(bits)
        place = found + tl.cumsum(marked) - marked
        found += tl.sum(marked)
        for _ in tl.range(tl.max(marked), num_stages=1):
            scatter(out + place, word * 32 + count_bits((bits - 1) & ~bits), (bits != 0) & (place < room))
            bits &= bits - 1
            place += 1
    tl.debug_barrier()
    return found


@triton.jit
def slot_of(job: Pass, row: Row, index: tl.tensor, live: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return what the result calls these keys of a row."""
    position = row.first_key + index
    if V.page_size:
        page = entry_at(job, row.sequence, position, live, V).to(tl.int32)
        return page * V.page_size + remainder(position, V.page_size)
    else:
        return position


@triton.jit
def find_candidates(row: Row, count: tl.tensor, is_marked: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """List at most `V.capacity` keys that include the best, and return their number."""
    if is_marked == 0:
        cutoff = first_cutoff(column_maxima(row.ranks, row.length, 0, V.capacity, V), count, V)
        mark(row, cutoff, None, 0, V.sweep, V.sweep)
    found = list_marked(row, row.candidates, V.capacity, V)
    if found > V.capacity:
        maxima = column_maxima(row.ranks, row.length, 0, V.capacity, V)
        low = first_cutoff(maxima, count, V)
        narrowed, first_tie = narrow_cutoff(row.ranks, row.length, low, tl.max(maxima), count, V.capacity, V)
        mark(row, narrowed, first_tie, 0, V.capacity, V.capacity)
        found = list_marked(row, row.candidates, V.capacity, V)
    return found


@triton.jit
def list_few(job: Pass, row: Row, out: tl.tensor, count: tl.tensor, is_marked: tl.tensor, V: tl.constexpr) -> None:
    """Write a list of at most half of `V.capacity`."""
    tl.static_assert(V.capacity < 2**15, "a sum of `above_or_tied` must fit in int32")
    place = tl.arange(0, V.capacity)
    if row.length > V.capacity:
        found = find_candidates(row, count, is_marked, V)
        index = tl.load(row.candidates + place, place < found, 0)
    else:
        found = row.length
        index = place
    ranks = tl.load(row.ranks + index, place < found, ABSENT)
    slots = slot_of(job, row, index, place < found, V)
    cutoff = bisect(ranks, tl.min(tl.where(ranks == ABSENT, HIGHEST, ranks)), found, count, count)
    kinds = above_or_tied(ranks, cutoff)
    sums = tl.sum(kinds)
    reached = (sums & 0xFFFF) + (sums >> 16)
    running = tl.cumsum(kinds)
    # The first ties are dropped. Where this is positive, it counts the later ones.
    kept_ties = (running >> 16) - tl.maximum(reached - count, 0)
    stays = (ranks > cutoff) | ((ranks == cutoff) & (kept_ties > 0))
    scatter(out + (running & 0xFFFF) + tl.maximum(kept_ties, 0) - 1, slots, stays)
    spare = tl.arange(0, V.capacity // 2) + reached
    tl.store(out + spare, -1, spare < count)


@triton.jit
def list_many(job: Pass, row: Row, out: tl.tensor, count: tl.tensor, V: tl.constexpr) -> None:
    """Write a list of any length, by narrowing the cutoff until exactly its keys pass."""
    found = row.length * 0
    if row.length > 0:
        cutoff, first_tie = narrow_cutoff(row.ranks, row.length, found + LOWEST, found + HIGHEST, count, count, V)
        mark(row, cutoff, first_tie, 0, V.capacity, V.capacity)
        found = list_marked(row, out, count, V)
    for start in tl.range(0, count, V.capacity, num_stages=1):
        place = start + tl.arange(0, V.capacity)
        slots = slot_of(job, row, tl.load(out + place, place < found, 0), place < found, V)
        tl.debug_barrier()  # Another thread may have had to read what this one overwrites.
        tl.store(out + place, tl.where(place < found, slots, -1), place < count)


@triton.jit
def hydra_top_keys_list(
    job: Pass, members: tl.tensor, lists: tl.tensor, count: tl.tensor, is_marked: tl.tensor, V: tl.constexpr
) -> None:
    """Write one query's list. `is_marked` says whether the two kernels below have run."""
    follow_previous_kernel(V)
    row = row_at(job, tl.program_id(0), members, V)
    if row.query < job.queries:
        out = lists + (row.sequence.to(tl.int64) * job.queries + row.query) * count
        if V.holds_list:
            list_few(job, row, out, count, is_marked, V)
        else:
            list_many(job, row, out, count, V)


@triton.jit
def hydra_top_keys_maxima(job: Pass, members: tl.tensor, V: tl.constexpr) -> None:
    """Write the maxima of one of a row's `V.parts` sets of columns."""
    WIDTH: tl.constexpr = V.capacity // V.parts
    follow_previous_kernel(V)
    row = row_at(job, tl.program_id(0) // V.parts, members, V)
    first = tl.program_id(0) % V.parts * WIDTH
    if row.length > V.capacity:
        tl.store(row.candidates + first + tl.arange(0, WIDTH), column_maxima(row.ranks, row.length, first, WIDTH, V))


@triton.jit
def hydra_top_keys_mark(job: Pass, members: tl.tensor, count: tl.tensor, V: tl.constexpr) -> None:
    """Mark a part of a row. Each of its blocks finds the same cutoff for itself."""
    follow_previous_kernel(V)
    row = row_at(job, tl.program_id(0) // V.parts, members, V)
    first = tl.program_id(0) % V.parts * V.sweep
    if (row.length > V.capacity) & (first < row.length):
        cutoff = first_cutoff(tl.load(row.candidates + tl.arange(0, V.capacity)), count, V)
        mark(row, cutoff, None, first, V.parts * V.sweep, V.sweep)
