"""Which rank needs which rows of a grid that is cut into slabs. A row is the tokens at one position of the cut axis.

A rank's queries attend to its *patch* of keys: a stretch of the axis in which they have the same windows as in the
whole. The patch holds its slab, the *halo* of other rows that they see, and zeros for the rest. On a circular axis,
positions run on past both ends, so the patch itself does not wrap.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from .._call.arguments import Axis


class Borrowed(NamedTuple):
    """The part of a halo that one rank owns."""

    rows: list[int]  # The message: rows of the owner's slab, each once and in order.
    places: list[int]  # Where they go in the patch. Around a ring, a row may have two.
    picks: list[int]  # Each place's row of the message.


class Patch(NamedTuple):
    length: int
    slab: range  # Where the slab is within the patch.
    halo: dict[int, Borrowed]  # The keys are the owners. Around a ring, one may be the rank itself.


def patch_of(axis: Axis, lengths: tuple[int, ...], rank: int) -> Patch:
    """Return a rank's patch. `lengths` are those of all slabs, and the window fits in their sum."""
    starts = [0, *accumulate(lengths)]
    slab = range(starts[rank], starts[rank + 1])
    total = starts[-1]
    if not slab:
        return Patch(axis.reach, range(0), {})
    seen, stop = _halo_positions(axis, slab, total)
    start = min([slab.start, *seen])
    stop = max(stop, start + axis.reach)
    if not axis.circular:
        stop = min(stop, total)
        start = min(start, stop - axis.reach)
    if axis.stride > 1:  # Stride groups count from the patch's start, which must be that of a group.
        start -= start % (axis.stride * axis.dilation)

    by_owner = defaultdict(list)
    for position in seen:
        owner = bisect_right(starts, position % total) - 1
        by_owner[owner].append((position % total - starts[owner], position - start))
    halo = {owner: _borrowed(pairs) for owner, pairs in sorted(by_owner.items())}
    return Patch(stop - start, range(slab.start - start, slab.stop - start), halo)


def _halo_positions(axis: Axis, slab: range, total: int) -> tuple[list[int], int]:
    """Return the positions outside the slab that its queries see, and where their windows end before any causal cut."""
    seen: list[int] = []
    dilation = axis.dilation
    stop = slab.stop
    for first in slab[:dilation]:  # These are the first queries of the dilation groups.
        group = first % dilation
        last = range(first, slab.stop, dilation)[-1]
        group_length = len(range(group, total, dilation))
        first_keys = axis.keys(first // dilation, group_length)
        last_keys = axis.keys(last // dilation, group_length)
        seen += range(group + first_keys.start * dilation, first, dilation)
        seen += range(last + dilation, group + last_keys.stop * dilation, dilation)
        stop = max(stop, group + (last_keys.start + axis.window - 1) * dilation + 1)
    return seen, stop


def _borrowed(pairs: list[tuple[int, int]]) -> Borrowed:
    """Return the part of a halo that these pairs of an owner's row and a place in the patch make up."""
    rows, places = zip(*sorted(pairs))
    message = {row: pick for pick, row in enumerate(dict.fromkeys(rows))}
    return Borrowed(list(message), list(places), [message[row] for row in rows])
