"""Giving an e4m3 q to kernels that read 16-bit queries, at no cost in memory.

The output is in bf16, which holds e4m3 exactly. If it has q's shape, q is widened into it, and the kernels attend in
place. That relies on two things, which a kernel that gets such a q must keep:

- A row of q is read only for its own row of the output.
- That row is written once, after every split of its keys has read it.

Each run widens for itself, because one that fails partway is followed by the other family's, on the same output.
It allocates its own scratch first, so that a lack of memory seldom raises after the caller's buffer was written.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._call.checks import FP8, output_dtype
from .._call.writing import copy_into


def widened(q: Tensor, out: Tensor, in_place: bool = True) -> Tensor:
    """Return the q for the kernels. A run that blanks all of `out` before it attends cannot do that `in_place`."""
    if q.dtype is not FP8:
        return q
    return copy_into(out if in_place and out.shape == q.shape else out.new_empty(q.shape), q)


def as_widened(q: Tensor) -> Tensor:
    """Return a tensor without memory that is laid out as `widened` lays out an e4m3 `q`."""
    return torch.empty(q.shape, dtype=output_dtype(q), device="meta")
