"""The shapes, types and strides of a producer's results."""

from __future__ import annotations

import math

import torch
from torch import Tensor

GROUP = 128
MAX_CODE = 448.0
MIN_SCALE = 1e-12

# The bits of an operator's `flags`, which call.h defines too.
COLUMN, PACKED, POWER_OF_TWO, ROUND_INTERMEDIATE = 1, 2, 4, 8
LAYOUT_FLAGS = {"row": 0, "column": COLUMN, "packed_ue8m0": PACKED}


def up4(count: int) -> int:
    return (count + 3) // 4 * 4


def new_codes(like: Tensor, width: int, flags: int) -> Tensor:
    """`fp8_linear` needs whole fours of rows, so the column-major layouts leave room for them."""
    leading, rows = like.shape[:-1], math.prod(like.shape[:-1])
    room = up4(rows) if flags & (COLUMN | PACKED) else rows
    return like.new_empty(room, width, dtype=torch.float8_e4m3fn)[:rows].view(*leading, width)


def new_scales(like: Tensor, width: int, flags: int) -> Tensor:
    leading, rows, groups = like.shape[:-1], math.prod(like.shape[:-1]), width // GROUP
    if not flags & (COLUMN | PACKED):
        return like.new_empty(*leading, groups, dtype=torch.float32)
    columns, dtype, one = (up4(groups) // 4, torch.int32, 0x7F7F7F7F) if flags & PACKED else (groups, torch.float32, 1)
    storage = like.new_empty(columns, up4(rows), dtype=dtype)
    storage[:, rows:] = one
    strides = [math.prod(leading[axis + 1 :]) for axis in range(len(leading))]
    return storage.as_strided((*leading, columns), (*strides, up4(rows)))


def unpack_ue8m0(packed: Tensor, groups: int) -> Tensor:
    """fp32 scales from `[rows, ceil(groups / 4)]` words of four exponents."""
    shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=packed.device)
    exponents = (packed[..., None] >> shifts & 0xFF).flatten(-2)[..., :groups]
    return (exponents << 23).view(torch.float32)
