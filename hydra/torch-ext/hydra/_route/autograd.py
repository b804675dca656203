"""The gradients of eager calls."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._call.arguments import Extras, Gradients, Options, Outcome
from .._common.torch_state import has_memory, needs_operator, refuse_second_order, refuse_tangents
from . import calls
from .calls import Prepared
from .gradients import differentiate, refuse_backward, save


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Prepared, q: Tensor, k: Tensor, v: Tensor, *optional: Any) -> tuple[Tensor, Any]:
        extras = Extras._make(optional)
        results = call.run(q, k, v, extras, k.shape[call.growing_dim])
        save(ctx, q, k, v, extras, call.options, results)
        out, lse, _ = results
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.lacking:
            refuse_backward(ctx.lacking)
        refuse_tangents((("the output's gradient", grad_out), ("the lse's gradient", grad_lse)))
        return None, *differentiate(ctx, grad_out, grad_lse, _backward)


class _Backward(torch.autograd.Function):
    """Takes q, k, v and the mask too, so that a second derivative raises even if `grad_out` is a constant."""

    @staticmethod
    def forward(
        ctx: Any, extras: Extras, options: Options, q: Tensor, k: Tensor, v: Tensor, _: Any, *outcome: Any
    ) -> Any:
        return tuple(calls.backward(q, k, v, extras, options, Outcome._make(outcome)))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        refuse_second_order()


def _backward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> Gradients:
    if needs_operator((q, k, v, *outcome), usable=has_memory):
        from . import operators  # This needs a build.

        return operators.backward(q, k, v, extras, options, outcome)
    if torch.is_grad_enabled():
        return Gradients._make(_Backward.apply(extras, options, q, k, v, extras.attn_mask, *outcome))
    return calls.backward(q, k, v, extras, options, outcome)
