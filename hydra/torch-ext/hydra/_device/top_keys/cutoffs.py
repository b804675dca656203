"""Finding by bisection a rank that enough keys reach, and not too many."""

import triton
import triton.language as tl

from .job import ABSENT, HIGHEST, LOWEST


@triton.jit
def bisect(ranks: tl.tensor, low: tl.tensor, found: tl.tensor, count: tl.tensor, enough: tl.tensor) -> tl.tensor:
    """Return a cutoff that from `count` to `enough` of these ranks reach, or else the highest that `count` reach.

    At most `found` reach `low`, below which the cutoff never goes.
    """
    high = tl.max(ranks)
    while (found > enough) & (low < high):
        middle = (low | high) - ((low ^ high) >> 1)  # This is the mean, rounded up, and it cannot overflow.
        reached = tl.sum((ranks >= middle).to(tl.int32))
        low = tl.where(reached >= count, middle, low)
        found = tl.where(reached >= count, reached, found)
        high = tl.where(reached >= count, high, middle - 1)
    return low


@triton.jit
def column_maxima(
    ranks: tl.tensor, length: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Read a row of ranks in lines of `V.capacity`, and return the maxima of `WIDTH` columns from `first`."""
    LINES: tl.constexpr = V.sweep // WIDTH
    index = tl.arange(0, LINES)[:, None] * V.capacity + (tl.arange(0, WIDTH) + first)[None, :]
    maxima = tl.full((WIDTH,), ABSENT, tl.int32)
    for start in tl.range(0, length, LINES * V.capacity, num_stages=1):
        maxima = tl.maximum(maxima, tl.max(tl.load(ranks + start + index, index < length - start, ABSENT), 0))
    return maxima


@triton.jit
def first_cutoff(maxima: tl.tensor, count: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return a rank that `count` keys of the row are sure to reach, if it has so many, since as many maxima do.

    The columns are at least twice `count`. If the best keys fall into them at random, at most 1.52 times `count` are
    expected to reach it. Neighbours, which tend to score alike, fall into different columns.
    """
    return bisect(maxima, tl.maximum(tl.min(maxima), LOWEST), count * 0 + V.capacity, count, count + count // 16)


@triton.jit
def passes(ranks: tl.tensor, index: tl.tensor, cutoff: tl.tensor, first_tie: tl.tensor) -> tl.tensor:
    """Return whether each key is above the cutoff, or on it and not before `first_tie`, which may be None."""
    if first_tie is None:
        return ranks >= cutoff
    else:
        return ranks >= cutoff + (index < first_tie).to(tl.int32)


@triton.jit
def narrow_cutoff(
    ranks: tl.tensor,
    length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    count: tl.tensor,
    enough: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """Return a cutoff from `low` to `high`, and its first tie, which from `count` to `enough` keys of a row pass.

    Each step reads the whole row. It bisects `(cutoff - low) * length + first_tie`, which no two keys share.
    """
    tl.static_assert(HIGHEST < 2**31 - 1, "`passes` adds 1 to a cutoff")
    least = length.to(tl.int64) * 0
    most = (high.to(tl.int64) - low + 1) * length - 1
    middle = tl.minimum(length.to(tl.int64), most)  # If too many pass because they tie on `low`, this shows it at once.
    found = length
    while (found > enough) & (least < most):
        cutoff = (middle // length + low).to(tl.int32)
        first_tie = (middle % length).to(tl.int32)
        counts = tl.zeros((V.capacity,), tl.int32)
        for start in tl.range(0, length, V.capacity, num_stages=1):
            index = start + tl.arange(0, V.capacity)
            counts += passes(tl.load(ranks + index, index < length, ABSENT), index, cutoff, first_tie).to(tl.int32)
        reached = tl.sum(counts)
        least = tl.where(reached >= count, middle, least)
        found = tl.where(reached >= count, reached, found)
        most = tl.where(reached >= count, most, middle - 1)
        middle = (least + most + 1) >> 1
    return (least // length + low).to(tl.int32), (least % length).to(tl.int32)
