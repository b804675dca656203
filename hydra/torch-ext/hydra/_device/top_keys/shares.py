"""Dividing the scoring of a pass equally among the blocks, by ranges that only the device knows.

The work is a line of *stretches*, each some consecutive tiles that are scored for one group. A group whose ranges
mostly overlap has a single stretch over all of them. Any other has one for each query, so the keys between its ranges
cost nothing. Where such stretches overlap, they store the same ranks twice.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .job import Pass, query_at, range_of, tiles_of

# The cost of starting on a stretch, counted in tiles.
LEAD = tl.constexpr(2)
PAST_ALL_TILES = tl.constexpr(2**30)


class Stretch(NamedTuple):
    """The part of a stretch that is in a block's share. It may be empty."""

    group: tl.tensor
    first: tl.tensor
    end: tl.tensor


@triton.jit
def hull_of(job: Pass, group: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return the first tile of a group's ranges, the tiles from there to their end, and the cost of them one by one."""
    sequence, query = query_at(job, group, V.members)
    first = group * 0 + PAST_ALL_TILES
    end = group * 0
    cost_apart = group * 0
    for member in tl.static_range(V.members):
        own_first, own_end = tiles_of(*range_of(job, sequence, query + member, group < job.groups))
        first = tl.where(own_end > 0, tl.minimum(first, own_first), first)
        end = tl.maximum(end, own_end)
        cost_apart += own_end - own_first + LEAD
    first = tl.minimum(first, end)
    return first, end - first, cost_apart


@triton.jit
def share_of(job: Pass, group: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return the row at which this block's walk begins, how far its share is from there, and how far its end is.

    `group` counts from 0 to the most groups that a pass may have.
    """
    _, tiles, cost_apart = hull_of(job, group, V)
    cost = tl.where(group < job.groups, tl.minimum(tiles + LEAD, cost_apart), 0)
    total = tl.sum(cost, 0).to(tl.int64)
    begin = (total * tl.program_id(0) // tl.num_programs(0)).to(tl.int32)
    end = (total * (tl.program_id(0) + 1) // tl.num_programs(0)).to(tl.int32)
    # One sum counts the groups that end before the share in its high 32 bits, and their cost in its low 32 bits.
    sums = tl.sum(tl.where(tl.cumsum(cost, 0) <= begin, cost.to(tl.int64) + (1 << 32), 0), 0)
    passed = sums.to(tl.int32)
    return (sums >> 32).to(tl.int32) * V.members, begin - passed, tl.where(begin < end, end - passed, 0)


@triton.jit
def next_stretch(job: Pass, row: tl.tensor, begin: tl.tensor, end: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return the stretch at a row, and the row, `begin` and `end` after it. The walk is over once `end <= 0`."""
    group = row // V.members
    first, tiles, cost_apart = hull_of(job, group, V)
    rows = row * 0 + V.members
    if V.members > 1:
        if tiles + LEAD > cost_apart:
            sequence, query = query_at(job, group, V.members)
            first, own_end = tiles_of(*range_of(job, sequence, query + row % V.members, group < job.groups))
            tiles = own_end - first
            rows = row * 0 + 1
    stretch = Stretch(group, first + tl.maximum(begin - LEAD, 0), first + tl.minimum(end - LEAD, tiles))
    return stretch, row + rows, begin - tiles - LEAD, end - tiles - LEAD
