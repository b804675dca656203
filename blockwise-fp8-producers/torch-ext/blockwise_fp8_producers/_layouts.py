"""The shapes, types and strides of a producer's results."""

from __future__ import annotations

import math

import torch
from torch import Tensor

GROUP = 128
MAX_CODE = 448.0
MIN_SCALE = 1e-12

# The bits of an operator's `flags`, which call.h defines too.
COLUMN, PACKED, POWER_OF_TWO, ROUND_INTERMEDIATE, NEW_OUTPUT, NEW_SCALE = 1, 2, 4, 8, 16, 32
LAYOUT_FLAGS = {"row": 0, "column": COLUMN, "packed_ue8m0": PACKED}


def up4(count: int) -> int:
    return (count + 3) // 4 * 4


def new_codes(like: Tensor, width: int) -> Tensor:
    return like.new_empty(*like.shape[:-1], width, dtype=torch.float8_e4m3fn)


def new_scales(like: Tensor, width: int, flags: int, padded: bool) -> Tensor:
    """A fake needs no padding, and a view of padded storage would put guards on a dynamic row count."""
    leading, room, groups = like.shape[:-1], up4(math.prod(like.shape[:-1])), width // GROUP
    if not flags & (COLUMN | PACKED):
        return like.new_empty(*leading, groups, dtype=torch.float32)
    columns, dtype, one = (up4(groups) // 4, torch.int32, 0x7F7F7F7F) if flags & PACKED else (groups, torch.float32, 1)
    shape, strides = (*leading, columns), (*[math.prod(leading[axis + 1 :]) for axis in range(len(leading))], room)
    if padded:
        return like.new_full((columns, room), one, dtype=dtype).as_strided(shape, strides)
    return like.new_empty_strided(shape, strides, dtype=dtype)


def unpack_ue8m0(packed: Tensor, groups: int) -> Tensor:
    """fp32 scales from `[rows, ceil(groups / 4)]` words of four exponents."""
    shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=packed.device)
    exponents = (packed[..., None] >> shifts & 0xFF).flatten(-2)[..., :groups]
    return exponents.to(torch.uint8).view(torch.float8_e8m0fnu).float()
