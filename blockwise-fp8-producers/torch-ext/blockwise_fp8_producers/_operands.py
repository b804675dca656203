"""A checked product, as the backends get it."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor


class Grouping(Enum):
    """How rows are assigned to weights."""

    DENSE = "dense"
    COUNTS = "counts"
    OFFSETS = "offsets"


class Operands(NamedTuple):
    codes: Tensor
    scales: Tensor
    weight_codes: Tensor
    weight_scales: Tensor
    vector: Tensor | None  # The bias of a dense product, or else the counts or the offsets.


# It takes the fields of `Operands`, with the shapes, strides, dtypes and device that it was prepared for.
Multiply = Callable[..., Tensor]


def result_shape(codes: Tensor, weight_codes: Tensor) -> tuple[int, ...]:
    return *codes.shape[:-1], weight_codes.shape[-2]


def new_result(codes: Tensor, weight_codes: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(result_shape(codes, weight_codes), dtype=dtype)
