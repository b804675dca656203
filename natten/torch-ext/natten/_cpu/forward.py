"""The forward pass on the CPU, in the precision that a call asks for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._call.arguments import STATS, Inputs, Results, Spec
from . import attention, eight_bit


def prepare_forward(spec: Spec, inputs: Inputs, want_lse: bool, train: bool) -> Callable[..., Results]:
    forward = eight_bit.forward if spec.eight_bit else attention.forward

    def run(tensors: tuple[Any, ...]) -> Results:
        out, lse = attention.without_autocast(forward, spec, Inputs(*tensors))
        # This backend's backward pass computes each softmax again, so its stats are never read.
        stats = lse.new_zeros(*lse.shape, STATS, dtype=torch.float32) if train else None
        return out, lse, stats

    return run
