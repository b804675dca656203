"""Which part of a grid takes part in a call: the stretch that a shorter grid of queries covers, and a sample's corner.

Tokens count along the keys' axis, so the queries' tensor may start at a later one.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Corners(NamedTuple):
    """The `grid_sizes` of a call. The last four fields have an entry for each axis."""

    pointer: tl.tensor
    strides: tl.tuple
    lengths: tl.tuple  # The keys' grid, which no size may exceed.
    reaches: tl.tuple  # The window fits in so many tokens.
    periods: tl.tuple  # A size that the window fits in must be a multiple of this.
    offsets: tl.tuple  # The token of the first query.


class Extent(NamedTuple):
    """The queries or the keys of one dilation group, along one axis."""

    base: tl.tensor  # Where position 0 is in their tensor. That may be before its start.
    start: tl.tensor  # The first position that the tensor has.
    stop: tl.tensor  # The positions from this one on are outside the sample's corner.
    end: tl.tensor  # The positions from this one on are outside the tensor.


@triton.jit
def load_corner(corners: Corners, batch: tl.tensor) -> tl.tuple:
    """Return a sample's sizes, and whether they are valid. If they are not, the sample is empty."""
    valid = True
    given = ()
    for AXIS in tl.static_range(len(corners.lengths)):
        address = corners.pointer + (batch.to(tl.int64) * corners.strides[0] + corners.strides[1] * AXIS)
        wide = tl.load(address).to(tl.int64)
        size = wide.to(tl.int32)
        valid &= (wide >= 0) & (wide <= corners.lengths[AXIS])
        valid &= (size < corners.reaches[AXIS]) | (size % corners.periods[AXIS] == 0)
        given += (size,)
    sizes = ()
    for AXIS in tl.static_range(len(given)):
        sizes += (tl.where(valid, given[AXIS], 0),)
    return sizes, valid


@triton.jit
def extent_of(
    first: tl.tensor, tokens: tl.tensor, size: tl.tensor, group: tl.tensor, dilation: tl.tensor, V: tl.constexpr
) -> Extent:
    """Return the extent of a tensor that has `tokens` from token `first` on, in a sample that ends at token `size`."""
    start = positions_before(first, group, dilation, V)
    end = positions_before(first + tokens, group, dilation, V)
    stop = tl.maximum(tl.minimum(positions_before(size, group, dilation, V), end), start)
    return Extent(base=group - first, start=start, stop=stop, end=end)


@triton.jit
def positions_before(token: tl.tensor, group: tl.tensor, dilation: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return how many tokens of a dilation group come before `token`, which is not negative."""
    if V.dilated:
        return (token - group + dilation - 1) // dilation
    else:
        return token
