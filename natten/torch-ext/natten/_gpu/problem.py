"""What a plan is a function of. The grid's size has no part in it, so one compilation serves all sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .._call.arguments import MAX_LENGTH, Axis, Inputs, Outcome, Spec
from .._common.gpu import Gpu
from .._common.integers import ceil_div, next_power_of_two
from .layouts import alignment_of, mappable

# From this many keys on, a forward call lasts long enough to pay for encoding tensor maps on the host.
LARGE_WINDOW = 2048
# Up to this many queries along a longer axis of keys, as in streaming, get boxes that are no thicker than they are.
FEW_QUERIES = 4


class Role(IntEnum):
    """What a launch computes: the output, its tangent, or the gradients of some inputs."""

    FORWARD = 0
    QUERIES = 1
    KEYS = 2
    EXTRA_KEYS = 3
    TANGENT = 4

    @property
    def transposed(self) -> bool:
        """Whether a block owns keys, and sweeps over queries."""
        return self in (Role.KEYS, Role.EXTRA_KEYS)


class Call(NamedTuple):
    """A call as a kernel family gets it to prepare. The family must not keep its tensors."""

    spec: Spec
    gpu: Gpu
    inputs: Inputs
    tf32: bool
    want_lse: bool = False
    train: bool = False
    outcome: Outcome | None = None  # These two are for the backward pass.
    deterministic: bool = False


class Problem(NamedTuple):
    axes: tuple[Axis, ...]
    dims: tuple[int, int]  # These are the head dims of keys and of values.
    group: int
    element_size: int
    bf16: bool
    tf32: bool
    alignment: int  # This many elements divide every address, stride and head dim.
    mappable: bool  # Tensor maps can describe the tensors that the kernel sweeps over.
    packed: bool
    negative_scale: bool
    padded: bool = False
    biased: bool = False
    bias_gradient: bool = False  # This kernel computes the bias's gradient.
    has_extras: bool = False
    extra_padded: bool = False  # Some additional keys may be padding.
    sized: bool = False  # The call has `grid_sizes`.
    shifted: bool = False  # The queries cover only a stretch of the keys' grid, from each axis's `offset` on.
    splits_strides: bool = False  # The first query is not the first of its stride group.
    thin: tuple[int, ...] = ()  # See `best_tiling`.

    @property
    def has_large_window(self) -> bool:
        # On three axes, a box visits about twice as many keys for a window of the same size.
        return math.prod(axis.window for axis in self.axes) >= LARGE_WINDOW // (2 if len(self.axes) == 3 else 1)

    @property
    def has_score_options(self) -> bool:
        """Whether scores depend on more than a plain window: on padding, a bias or a circular axis."""
        return self.padded or self.biased or any(axis.circular for axis in self.axes)

    @property
    def is_plain(self) -> bool:
        """Whether a block has one sweep of a plain window, which takes the fewest registers."""
        return not (self.has_score_options or self.has_extras or self.sized)

    @property
    def dilated(self) -> bool:
        return any(axis.dilation > 1 for axis in self.axes)


def problem_of(call: Call, tokens: Mapping[str, Tensor], swept: Mapping[str, Tensor]) -> Problem:
    """Return the problem of one kernel.

    `tokens` are all of its tensors that have a head dim, and `swept` are those that it sweeps over.
    """
    spec = call.spec
    q = tokens["q"]
    k = tokens["k"]
    v = tokens["v"]
    alignment = min(alignment_of(x, q.element_size()) for x in tokens.values())
    padded = call.inputs.padding is not None
    sized = call.inputs.grid_sizes is not None
    # A tensor map neither wraps around nor leaves tokens out.
    by_address = any(axis.circular for axis in spec.axes) or (padded and "k" in swept) or sized
    # In full attention, the queries and the keys have unrelated lengths.
    windowed = [dim for dim, axis in enumerate(spec.axes, 1) if axis.window < MAX_LENGTH or axis.offset]
    shifted = any(q.shape[dim] != k.shape[dim] for dim in windowed)
    return Problem(
        axes=spec.axes,
        dims=(k.shape[-1], v.shape[-1]),
        group=q.shape[-2] // k.shape[-2],
        element_size=q.element_size(),
        bf16=q.dtype is torch.bfloat16,
        tf32=call.tf32,
        alignment=alignment,
        mappable=alignment == 8 and not by_address and all(map(mappable, swept.values())),
        packed=call.inputs.cu_seqlens_q is not None,
        negative_scale=spec.scale < 0,
        padded=padded,
        biased=call.inputs.rpb is not None,
        has_extras=call.inputs.extra_k is not None,
        extra_padded=call.inputs.extra_padding is not None,
        sized=sized,
        shifted=shifted,
        splits_strides=any(axis.stride > 1 and axis.offset % (axis.stride * axis.dilation) for axis in spec.axes),
        thin=tuple(map(_thin_side, spec.axes, q.shape[1:-2], k.shape[1:-2])) if shifted else (),
    )


def _thin_side(axis: Axis, queries: int, keys: int) -> int:
    """Return the side of a box that holds all queries of a dilation group, if they are a few new ones, or else 0."""
    positions = max(ceil_div(queries, axis.dilation), 1)
    return next_power_of_two(positions) if queries < keys and positions <= FEW_QUERIES else 0
