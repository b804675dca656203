"""Dropout's argument and its seed. `_device.dropout` says how the seed decides what is dropped."""

from __future__ import annotations

import torch
from torch import Tensor

from .arguments import Extras, Options
from .scalars import number

WORDS = 2**32


def probability(dropout_p: float) -> float:
    dropout_p = number("dropout_p", dropout_p)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    return dropout_p


def threshold(dropout_p: float) -> int:
    """Return the int32 that this share of all int32 values are below."""
    return int(dropout_p * WORDS) - WORDS // 2


def seeded(q: Tensor, extras: Extras, options: Options) -> Extras:
    """Return the extras of a checked call, with a new seed if it has dropout.

    torch draws the seed on the device. So it follows `torch.manual_seed`, comes again when checkpointing restores the
    generator, and changes with each replay of a CUDA graph.
    """
    if not options.dropout_p:
        return extras
    return extras._replace(dropout_seed=torch.randint(WORDS, (2,), dtype=torch.int64, device=q.device))
