"""The gradients of `sparse_attention`.

An eager call goes through `attend`. An operator registers `save` and `differentiate` as its autograd.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Optional

import torch
from torch import Tensor

from .._call.sparse_gradients import SparseGradients, SparseOperands
from .._common.torch_state import has_memory, is_zero_tensor, needs_operator, refuse_second_order, refuse_tangents
from . import sparse_gradients_calls
from .gradients import sink_gradient

# Takes q, kv, the indices and the sink logits. It returns the output, and an lse `[queries, heads]` with the sinks.
Forward = Callable[[Tensor, Tensor, Tensor, Optional[Tensor]], tuple[Tensor, Tensor]]


def attend(
    forward: Forward, q: Tensor, kv: Tensor, indices: Tensor, sink_logits: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the results of `forward`, with their gradients. The arguments must have been checked."""
    return _Attend.apply(forward, scale, q, kv, indices, sink_logits)


def save(
    ctx: Any, q: Tensor, kv: Tensor, indices: Tensor, sink_logits: Tensor | None, scale: float, out: Tensor, lse: Tensor
) -> None:
    ctx.scale = scale
    ctx.save_for_backward(q, kv, indices, sink_logits, out, lse)
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    """Return a gradient, or None, for each of q, kv, the indices and the sink logits."""
    refuse_tangents((("the output's gradient", grad_out), ("the lse's gradient", grad_lse)))
    q, kv, indices, sink_logits, out, lse = ctx.saved_tensors
    operands = SparseOperands(
        q=q,
        kv=kv,
        indices=indices,
        sink_logits=sink_logits,
        out=out,
        lse=lse,
        grad_out=torch.zeros_like(out) if grad_out is None or is_zero_tensor(grad_out) else grad_out,
        grad_lse=None if grad_lse is None or is_zero_tensor(grad_lse) else grad_lse,
    )
    grads = _backward(operands, ctx.scale)
    grad_sink_logits = None if sink_logits is None else sink_gradient(sink_logits, lse.T, grads.delta.T)
    return grads.q, grads.kv, None, grad_sink_logits


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Forward, scale: float, q: Tensor, kv: Tensor, indices: Tensor, sink_logits: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = forward(q, kv, indices, sink_logits)
        save(ctx, q, kv, indices, sink_logits, scale, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *differentiate(ctx, grad_out, grad_lse)


class _Backward(torch.autograd.Function):
    """Takes all the operands, so that a second derivative raises even if `grad_out` is a constant."""

    @staticmethod
    def forward(ctx: Any, scale: float, *operands: Any) -> Any:
        return tuple(sparse_gradients_calls.backward(SparseOperands._make(operands), scale))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        refuse_second_order()


def _backward(operands: SparseOperands, scale: float) -> SparseGradients:
    if needs_operator(operands, usable=has_memory):
        from . import sparse_gradients_operator  # This needs a build.

        return sparse_gradients_operator.backward(operands, scale)
    if torch.is_grad_enabled():
        return SparseGradients._make(_Backward.apply(scale, *operands))
    return sparse_gradients_calls.backward(operands, scale)
