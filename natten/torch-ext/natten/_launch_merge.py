"""The launch of the kernel that merges attention over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ._device.merge import natten_merge
from ._problem import ceil_div, power_of_two

ELEMENTS = 2048  # for each block


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    *shape, dim = outputs[0].shape
    out, lse = outputs[0].new_empty(*shape, dim), outputs[0].new_empty(shape, dtype=torch.float32)
    tile = min(power_of_two(dim), ELEMENTS)
    rows = ELEMENTS // tile
    with torch.cuda.device_of(out):
        natten_merge[ceil_div(lse.numel(), rows), max(ceil_div(dim, tile), 1)](
            tuple(outputs), tuple(x.contiguous() for x in lses), out, lse, lse.numel(), dim, rows, tile,
            enable_fp_fusion=True,
        )  # fmt: skip
    return out, lse
