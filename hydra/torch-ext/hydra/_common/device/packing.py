# Generated from common/device/packing.py by `scripts/run sync`. Edit that file, not this one.
"""What comes before a pass over packed sequences: putting their starts in order, and blanking the results.

Blocks find their sequence by a binary search, so starts must never fall. A buffer that is longer than the batch may end
in zeros, though: the batch ends where its starts first fall. Starts that rise again after that would give a token to
two sequences. Such a batch is *malformed*. If the caller sets a limit, so is one with a start past it, or with a
sequence that begins below 0. Nothing can raise here, so a malformed batch has no sequences, and its results are NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# A block reads `SCAN` starts at a time, and writes `CHUNK` elements at a time.
SCAN = tl.constexpr(256)
CHUNK = tl.constexpr(4096)
# Starts are clamped to this, which is the highest int32.
MAX_START = tl.constexpr(2**31 - 1)


class Blank(NamedTuple):
    """A dense result, and what its tokens outside all sequences get."""

    pointer: tl.tensor
    size: tl.tensor
    value: tl.tensor


@triton.jit
def start_at(starts: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return starts as they were given. Past the end, the last one repeats."""
    return tl.load(starts + tl.minimum(index, count - 1)).to(tl.int64)


@triton.jit
def clamped(start: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(start, 0), MAX_START).to(tl.int32)


@triton.jit
def survey(starts: tl.tensor, count: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """Return the index of the last start before the first fall, and whether the starts are malformed.

    If `limit` is None, starts that are out of range count as if they were clamped.
    """
    peak = count - 1
    last_rise = -1
    for first in tl.range(0, count, SCAN, num_stages=1):
        index = first + tl.arange(0, SCAN)
        start = start_at(starts, index, count)
        stop = start_at(starts, index + 1, count)
        step = clamped(stop) - clamped(start)
        peak = tl.minimum(peak, tl.min(tl.where(step < 0, index, count)))
        rise = tl.where(step > 0, index, -1)
        if limit is not None:  # A start that is out of range counts as a rise after the end.
            rise = tl.where((start > limit) | ((start < 0) & (start < stop)), count, rise)
        last_rise = tl.maximum(last_rise, tl.max(rise))
    return peak, last_rise > peak


@triton.jit
def put_in_order(
    cu_seqlens_q: tl.tensor, cu_seqlens_k: tl.tensor, ordered: tl.tensor, count: tl.tensor, limits: tl.tuple
) -> tl.tensor:
    """Write `count` starts for the queries and as many for the keys. Return whether they are malformed."""
    q_peak, q_malformed = survey(cu_seqlens_q, count, limits[0])
    k_peak, k_malformed = survey(cu_seqlens_k, count, limits[1])
    malformed = q_malformed | k_malformed
    for first in tl.range(tl.program_id(0) * SCAN, count, tl.num_programs(0) * SCAN, num_stages=1):
        index = first + tl.arange(0, SCAN)
        q_start = clamped(start_at(cu_seqlens_q, index, q_peak + 1))
        k_start = clamped(start_at(cu_seqlens_k, index, k_peak + 1))
        tl.store(ordered + index, tl.where(malformed, 0, q_start), index < count)
        tl.store(ordered + count + index, tl.where(malformed, 0, k_start), index < count)
    return malformed


@triton.jit
def fill(blank: Blank, malformed: tl.tensor) -> None:
    """Write this block's share of a result."""
    value = tl.where(malformed, float("nan"), blank.value)
    values = (tl.zeros((CHUNK,), tl.float32) + value).to(blank.pointer.dtype.element_ty)
    offset = tl.arange(0, CHUNK)
    whole = tl.cast(blank.size, tl.int64) // CHUNK
    # A mask would keep the compiler from writing 16 bytes at a time, so only the rest has one.
    for chunk in tl.range(tl.program_id(0).to(tl.int64), whole, tl.num_programs(0), num_stages=1):
        tl.store(blank.pointer + chunk * CHUNK + offset, values)
    if tl.program_id(0) == 0:
        tl.store(blank.pointer + whole * CHUNK + offset, values, offset < blank.size % CHUNK)


@triton.jit
def begin_packed_batch(
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    ordered: tl.tensor,
    count: tl.tensor,
    limits: tl.tuple,
    blanks: tl.tuple,
    V: tl.constexpr,
) -> None:
    """Write the starts in order, and fill each of `blanks`."""
    malformed = put_in_order(cu_seqlens_q, cu_seqlens_k, ordered, count, limits)
    for index in tl.static_range(len(blanks)):
        fill(blanks[index], malformed)
