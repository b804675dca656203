"""How the warp-specialised kernels see the tensors: tensor maps over one dilation group, and the sizes of that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call.arguments import Axis, Inputs
from ..._common import runtime
from ..._common.hopper.tensor_maps import SwizzledMap
from ..._common.parameters import ALIGNED, pointer
from ..._device.geometry import AxisSizes
from ..._device.hopper.boxes import Outer
from ..layouts import axis_sizes, stand_in, strides_of
from .plan import HopperConfig

# Each launch of the backward pass gives these two buffers.
SUMMARIES = pointer("summaries", torch.float32, ALIGNED)
COUNTER = pointer("counter", torch.int32, ALIGNED)


class Mapped(NamedTuple):
    """The two arguments that describe a tensor which each launch gives."""

    desc: Any
    outer: Any  # An `Outer`.


def box_map(path: str, like: Tensor, axes: Sequence[Axis], sides: Sequence[int], width: int) -> Mapped:
    """Describe the map over a tensor `[batch, *grid, head, dim]`, for boxes of tokens with `width` dims of one head.

    A map has five dims at most. So its first one runs through the whole tensor in steps of 16 bytes: see `Outer`.
    """
    unit = ALIGNED // like.element_size()
    batch, *grid, heads, dim = like.shape
    batch_step, *steps, head_step, _ = (stride // unit for stride in strides_of(like))
    last = (batch - 1) * batch_step + (heads - 1) * head_step
    last += sum((axis.dilation - 1) * step for axis, step in zip(axes, steps))
    shape = [last + 1, *(length // axis.dilation for length, axis in zip(grid, axes)), dim]
    strides = [unit, *(max(step * axis.dilation, 1) * unit for step, axis in zip(steps, axes)), 1]
    tensor_map = SwizzledMap(like.dtype, shape, strides, block_shape=(1, *sides, width))
    return Mapped(tensor_map.argument(path), Outer(batch=batch_step, head=head_step, groups=tuple(steps)))


def group_sizes(axes: Sequence[Axis], rows: Tensor, columns: Tensor, sides: Sequence[int]) -> tuple[AxisSizes, ...]:
    """Return the sizes of a launch, with the lengths of one dilation group."""
    sizes = axis_sizes(axes, rows=rows.shape[1:-2], columns=columns.shape[1:-2], sides=sides)
    return tuple(
        axis._replace(rows=axis.rows // axis.dilation, columns=axis.columns // axis.dilation) for axis in sizes
    )


def grad_out_like(q: Tensor, config: HopperConfig) -> Tensor:
    """Return a stand-in for the output's gradient, which the backward pass makes contiguous."""
    return stand_in(runtime.contiguous((*q.shape[:-1], config.v.size), q.dtype))


def sums_layout(q: Tensor, config: HopperConfig) -> runtime.TensorLayout:
    """Return the layout in which the fused backward kernel adds up the queries' gradients."""
    return runtime.contiguous((*q.shape[:-1], config.sums_dim), torch.float32)


def without_padding(inputs: Inputs, keys_too: bool) -> Inputs:
    """Return the inputs with contiguous masks, and with zeros for the values that those hide.

    The copy engine loads padding too, which may hold NaN, and a weight of 0 does not hide that. The keys need the same
    only where a product sums over them.
    """
    for mask, k, v in (("padding", "k", "v"), ("extra_padding", "extra_k", "extra_v")):
        padding = getattr(inputs, mask)
        if padding is not None:
            hidden = padding[..., None, None]
            cleared = {name: torch.where(hidden, 0, getattr(inputs, name)) for name in ((k, v) if keys_too else (v,))}
            inputs = inputs._replace(**{name: x.contiguous() for name, x in {**cleared, mask: padding}.items()})
    return inputs
