# Generated from common/offsets.py by `scripts/run sync`. Edit that file, not this one.
"""The lengths of packed sequences, for counting FLOPs. Attention itself never reads them on the host."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from .torch_state import example_size, has_memory


def packed_lengths(offsets: Tensor, tokens: int) -> list[int]:
    """Return each sequence's length, with the offsets kept in order and within the tokens.

    Offsets that are only traced, or that a captured graph will read later, have no values yet. Their sequences share
    the tokens equally.
    """
    if not has_memory(offsets) or (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        count = example_size(offsets.shape[0]) - 1
        return [(tokens + index) // count for index in range(count)]
    ends = list(accumulate((min(max(offset, 0), tokens) for offset in offsets.tolist()), max))
    return [end - start for start, end in zip(ends, ends[1:])]
