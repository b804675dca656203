"""`merge_states` in PyTorch: for the CPU, and wherever gradients are needed."""

from __future__ import annotations

import torch
from torch import Tensor


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    stacked = torch.stack(lses)
    top = stacked.detach().amax(0).nan_to_num(neginf=0.0)
    weights = (stacked - top).exp()
    empty = weights.sum(0) == 0
    total = weights.sum(0).masked_fill(empty, 1)
    out = outputs[0].new_zeros(outputs[0].shape, dtype=torch.float32)
    for output, lse, weight in zip(outputs, lses, weights):
        out = out + output.float().masked_fill(lse[..., None] == -torch.inf, 0) * (weight / total)[..., None]
    return out.to(outputs[0].dtype).contiguous(), (top + total.log()).masked_fill(empty, -torch.inf).contiguous()
