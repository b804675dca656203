"""`merge_states` in PyTorch: for the CPU, and wherever gradients are needed."""

from __future__ import annotations

import torch
from torch import Tensor


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    stacked = torch.stack(lses)
    row_max = stacked.detach().amax(0).nan_to_num(neginf=0.0)
    weights = (stacked - row_max).exp()
    empty = weights.sum(0) == 0
    row_sum = weights.sum(0).masked_fill(empty, 1)
    out = outputs[0].new_zeros(outputs[0].shape, dtype=torch.float32)
    for output, lse, weight in zip(outputs, lses, weights):
        # The output of a state that saw no key may hold NaN, which a weight of 0 would not remove.
        values = output.float().masked_fill(lse[..., None] == -torch.inf, 0)
        out = out + values * (weight / row_sum)[..., None]
    merged_lse = (row_max + row_sum.log()).masked_fill(empty, -torch.inf)
    return out.to(outputs[0].dtype).contiguous(), merged_lse.contiguous()
