"""How the kernels walk their operands, and which of those must be copied first."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.parameters import ALIGNED


class Strides(NamedTuple):
    """In elements. A dim of size 1 has the stride that a contiguous tensor would."""

    expert: int
    row: int
    column: int


def strides_of(x: Tensor, experts: int) -> Strides | None:
    """Return the strides of `x` as `[experts, rows, columns]`, or None if no strides describe that."""
    shape = experts, math.prod(x.shape[:-1]) // experts, x.shape[-1]
    try:
        strides = torch.empty_strided(x.shape, x.stride(), device="meta").view(shape).stride()
    except RuntimeError:
        return None
    dense = shape[1] * shape[2], shape[2], 1
    return Strides._make(stride if size > 1 else usual for size, stride, usual in zip(shape, strides, dense))


def code_strides_of(codes: Tensor, experts: int) -> Strides | None:
    """Return the same, but only if the rows are contiguous, and lie apart by multiples of 16 bytes."""
    strides = strides_of(codes, experts)
    if strides is None or strides.column != 1:
        return None
    return strides if all(stride > 0 and stride % ALIGNED == 0 for stride in strides[:2]) else None


def realigned(codes: Tensor) -> Tensor:
    """Return the codes with the same strides, at an address that is a multiple of 16."""
    if codes.data_ptr() % ALIGNED == 0:
        return codes
    span = 1 + sum((size - 1) * stride for size, stride in zip(codes.shape, codes.stride()))
    return codes.as_strided((span,), (1,)).clone().as_strided(codes.shape, codes.stride())
