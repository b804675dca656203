"""Who needs which rows when a grid is cut into slabs. A row is all the tokens at one position of the sharded axis.

A rank runs ordinary neighborhood attention on its *patch*: a stretch of the axis in which its own queries have the same
windows as in the whole. The patch holds its slab, the *halo* of other rows that they see, and zeros for the rest. On a
circular axis, positions run on past both ends, so the patch itself does not wrap.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from .._call.arguments import Axis


class Borrowed(NamedTuple):
    """The part of a halo that one rank owns."""

    rows: list[int]  # of the owner's slab, each once and in order: the message
    places: list[int]  # in the patch. Around a ring, a row may have two.
    picks: list[int]  # for each place, its row of the message


class Patch(NamedTuple):
    length: int
    slab: range  # within the patch
    halo: dict[int, Borrowed]  # by owner, which around a ring may be the rank itself


def patch_of(axis: Axis, lengths: tuple[int, ...], rank: int) -> Patch:
    """`lengths` are those of all slabs, and the window fits in their sum."""
    starts = [0, *accumulate(lengths)]
    slab, total, least = range(starts[rank], starts[rank + 1]), starts[-1], axis.window * axis.dilation
    if not slab:
        return Patch(least, range(0), {})
    seen, stop = _reach(axis, slab, total)
    start = min([slab.start, *seen])
    stop = max(stop, start + least)
    if not axis.circular:
        stop = min(stop, total)
        start = min(start, stop - least)
    if axis.stride > 1:  # Its groups count from the start.
        start -= start % (axis.stride * axis.dilation)

    by_owner = defaultdict(list)
    for position in seen:
        owner = bisect_right(starts, position % total) - 1
        by_owner[owner].append((position % total - starts[owner], position - start))
    halo = {owner: _borrowed(pairs) for owner, pairs in sorted(by_owner.items())}
    return Patch(stop - start, range(slab.start - start, slab.stop - start), halo)


def _reach(axis: Axis, slab: range, total: int) -> tuple[list[int], int]:
    """The positions outside the slab that its queries see, and where their windows end before any causal cut."""
    seen: list[int] = []
    gap, stop = axis.dilation, slab.stop
    for first in slab[:gap]:  # of each dilation group
        group, last = first % gap, range(first, slab.stop, gap)[-1]
        early, late = (axis.keys(query // gap, len(range(group, total, gap))) for query in (first, last))
        seen += range(group + early.start * gap, first, gap)
        seen += range(last + gap, group + late.stop * gap, gap)
        stop = max(stop, group + (late.start + axis.window - 1) * gap + 1)
    return seen, stop


def _borrowed(pairs: list[tuple[int, int]]) -> Borrowed:
    rows, places = zip(*sorted(pairs))
    message = {row: pick for pick, row in enumerate(dict.fromkeys(rows))}
    return Borrowed(list(message), list(places), [message[row] for row in rows])
