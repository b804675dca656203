"""How tensors `[batch, *grid, head, dim]` lie in memory, and the records in which kernels learn of that."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._call.arguments import STATS, Axis, Inputs
from .._common.integers import ceil_div
from .._common.parameters import INT32_LIMIT, int64, pointer
from .._common.runtime import TensorLayout, contiguous
from .._device.extents import Corners
from .._device.geometry import AxisSizes
from .._device.memory import Strided


def result_layouts(
    inputs: Inputs, want_lse: bool, train: bool
) -> tuple[TensorLayout, TensorLayout | None, TensorLayout | None]:
    """Return the layouts of a forward pass's output, lse and stats. One that is not wanted is None."""
    rows = inputs.q.shape[:-1]
    out = contiguous((*rows, inputs.v.shape[-1]), inputs.q.dtype)
    lse = contiguous(rows, torch.float32) if want_lse else None
    stats = contiguous((*rows, STATS), torch.float32) if train else None
    return out, lse, stats


def stand_in(layout: TensorLayout) -> Tensor:
    """Return a tensor without memory that lies as an allocation with this layout will."""
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")


def strides_of(x: Tensor) -> tuple[int, ...]:
    """Return the strides, with 0 for a dim of size 1. Its stride is arbitrary, and must not spoil the alignment."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride()))


def alignment_of(x: Tensor, element_size: int) -> int:
    """Return how many elements divide the address, the strides and the head dim, up to 16 bytes of `element_size`."""
    *outer, inner = strides_of(x)
    return math.gcd(16 // element_size, x.data_ptr() // x.element_size(), x.shape[-1], *outer) if inner == 1 else 1


def mappable(x: Tensor) -> bool:
    shape, strides = map_geometry(x)
    return x.numel() > 0 and max(shape) < INT32_LIMIT and all(strides)


def map_geometry(x: Tensor) -> tuple[list[int], list[int]]:
    """Return a tensor map's shape and strides: `[batch, *grid, lane]`, where a lane runs through a token's heads."""
    *outer, heads, dim = x.shape
    lane = (heads - 1) * x.stride(-2) + dim
    strides = [stride if size > 1 else 8 for size, stride in zip(outer, x.stride())]
    return [*outer, lane], [*strides, 1]


def offset_bound(x: Tensor, shifts: Sequence[int] = ()) -> int:
    """Return a bound on the offsets within one head of one batch row, counted from `shifts` tokens before its start."""
    _, *grid_strides, _, dim_stride = strides_of(x)
    _, *grid, _, dim = x.shape
    before = sum(shift * stride for shift, stride in zip(shifts, grid_strides))
    return before + sum(length * stride for length, stride in zip(grid, grid_strides)) + dim * dim_stride


def strided(path: str, x: Tensor, alignment: int) -> Strided:
    """Describe a tensor like `x` that each launch gives. `alignment` is in elements."""
    *outer, inner = strides_of(x)
    return Strided(
        pointer=pointer(path, x, alignment * x.element_size()),
        strides=(*(int64(stride, alignment) for stride in outer), int64(inner)),
    )


def axis_sizes(
    axes: Sequence[Axis],
    rows: Sequence[int],
    columns: Sequence[int],
    sides: Sequence[int],
    sequences: int = 0,
) -> tuple[AxisSizes, ...]:
    """`rows` and `columns` are the two grids, and `sides` those of a box of rows. A packed sequence may add a box."""
    return tuple(
        AxisSizes(
            rows=own,
            columns=other,
            window=axis.window,
            dilation=axis.dilation,
            offset=axis.offset,
            tiles=ceil_div(ceil_div(own, axis.dilation), side) + sequences,
        )
        for axis, own, other, side in zip(axes, rows, columns, sides)
    )


def corners_of(axes: Sequence[Axis], inputs: Inputs) -> Corners | None:
    """Describe the `grid_sizes` of the `inputs` that each launch gives, if they have any."""
    if inputs.grid_sizes is None:
        return None
    return Corners(
        pointer=pointer("inputs.grid_sizes", inputs.grid_sizes),
        strides=tuple(map(int64, inputs.grid_sizes.stride())),
        lengths=tuple(inputs.k.shape[1:-2]),
        reaches=tuple(axis.reach for axis in axes),
        periods=tuple(axis.period for axis in axes),
        offsets=tuple(axis.offset for axis in axes),
    )


def count_boxes(axes: Sequence[AxisSizes]) -> int:
    """Return the boxes of rows in one head of one batch row."""
    return math.prod(axis.dilation * axis.tiles for axis in axes)


def add_splits(sums: Tensor, splits: int, like: Tensor) -> Tensor:
    """Return the gradient of `like`, from fp32 sums that have `splits` batch rows for each of its own."""
    batch, *rest = like.shape
    return sums.view(batch, splits, *rest).sum(1).to(like.dtype)


def check_blocks(blocks: int, query: Tensor) -> int:
    if blocks >= INT32_LIMIT:
        raise ValueError(f"query of shape {list(query.shape)} needs more blocks than a GPU can launch")
    return blocks
