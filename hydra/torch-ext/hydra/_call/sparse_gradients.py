"""The records of `sparse_attention`'s backward pass."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class SparseOperands(NamedTuple):
    """What the backward pass reads. Any strides will do."""

    q: Tensor  # [queries, heads, dim]
    kv: Tensor  # [keys, dim]
    indices: Tensor  # [queries, listed]
    sink_logits: Tensor | None  # [heads]
    out: Tensor  # [queries, heads, value_dim]
    lse: Tensor  # [queries, heads], in fp32. It includes the sink logits.
    grad_out: Tensor
    grad_lse: Tensor | None


class SparseGradients(NamedTuple):
    """What it returns, all contiguous."""

    q: Tensor
    kv: Tensor
    delta: Tensor  # [queries, heads], in fp32.
