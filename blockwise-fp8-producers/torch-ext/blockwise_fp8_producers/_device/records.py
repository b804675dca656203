"""What the kernels are given. Strides count elements, and the stride between experts is 0 where there is none."""

from typing import NamedTuple

import triton.language as tl

# So many elements of a row share a scale, and so many rows of a weight.
GROUP = tl.constexpr(128)


class Codes(NamedTuple):
    """Rows of e4m3 as bytes. Each row is contiguous, and starts at a multiple of 16 bytes."""

    pointer: tl.tensor
    stride_expert: tl.tensor
    stride_row: tl.tensor


class Scales(NamedTuple):
    """A weight's scales have a row for each 128 of its rows. Packed scales have a column for each four groups."""

    pointer: tl.tensor
    stride_expert: tl.tensor
    stride_row: tl.tensor
    stride_column: tl.tensor


class Vector(NamedTuple):
    pointer: tl.tensor
    stride: tl.tensor


class Sizes(NamedTuple):
    rows: tl.tensor  # With counts, this is the capacity of one expert.
    columns: tl.tensor  # This is N, the width of the result.
    groups: tl.tensor  # This is K / 128.
    experts: tl.tensor
    row_tiles: tl.tensor  # For experts, this is the most that any routing can need.


class Job(NamedTuple):
    """All of a product but its codes."""

    scales: Scales
    weight_scales: Scales
    bias: Vector  # Its pointer may be None, as may that of `bounds`.
    bounds: Vector  # These are the counts or the offsets.
    out: tl.tensor  # It is contiguous.
    sizes: Sizes


class Splits(NamedTuple):
    """Where blocks that share a tile's groups meet. Both pointers are None if one block takes all groups."""

    partials: tl.tensor  # These are fp32 `[splits, rows, columns]`.
    counters: tl.tensor  # There is one for each tile, which is 0 before and after a launch.
    groups: tl.tensor  # Each block takes so many, and the last one the rest.
