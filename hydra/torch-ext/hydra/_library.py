"""Opaque operators for tracers. Eager calls bypass them, since a custom op costs more than a short decode."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _dispatch
from ._ops import add_op_namespace_prefix


@torch.library.custom_op(add_op_namespace_prefix("attention"), mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    window: int,
    pinned: int,
    scale: float,
    softcap: float,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    scalars = causal, window or None, pinned, scale, softcap or None, return_lse
    out, lse = _dispatch.attend(q, k, v, lengths, sinks, scalars)
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


@attention.register_fake
def _attention_shapes(q: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return_lse = rest[-1]
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1] if return_lse else (0,), dtype=torch.float32)


@torch.library.custom_op(add_op_namespace_prefix("merge_states"), mutates_args=())
def merge_states(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return _dispatch.merge(outputs, lses)


@merge_states.register_fake
def _merged_shapes(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outputs[0].new_empty(outputs[0].shape), lses[0].new_empty(lses[0].shape)
