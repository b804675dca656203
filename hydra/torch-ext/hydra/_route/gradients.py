"""What eager calls and the operators share of autograd: what is saved, and how it becomes gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._call.arguments import Extras, Gradients, Options, Outcome, Results
from .._call.checks import lacks_backward
from .._common.torch_state import is_zero_tensor

Backward = Callable[[Tensor, Tensor, Tensor, Extras, Options, Outcome], Gradients]


def save(ctx: Any, q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, results: Results) -> None:
    ctx.options = options
    ctx.lacking = lacks_backward(k, extras)
    if not ctx.lacking:
        ctx.save_for_backward(q, k, v, *extras, *results)
    ctx.set_materialize_grads(False)


def refuse_backward(lacking: str) -> NoReturn:
    raise NotImplementedError(f"{lacking} has no backward pass in hydra: use torch.no_grad(), or detach the inputs")


def differentiate(
    ctx: Any,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    backward: Backward,
) -> tuple[Tensor | None, ...]:
    """Return a gradient, or None, for each of q, k, v and the extras."""
    q, k, v, *optional, out, lse, stats = ctx.saved_tensors
    extras = Extras._make(optional)
    outcome = Outcome(
        out=out,
        stats=stats,
        grad_out=torch.zeros_like(out) if grad_out is None or is_zero_tensor(grad_out) else grad_out,
        grad_lse=None if grad_lse is None or is_zero_tensor(grad_lse) else grad_lse,
    )
    options = ctx.options
    if extras.attn_mask is not None and extras.attn_mask.requires_grad:
        options = options._replace(differentiate_mask=True)
    grads = backward(q, k, v, extras, options, outcome)
    grad_sink_logits = None if extras.sink_logits is None else sink_gradient(extras.sink_logits, lse, grads.delta)
    return grads.q, grads.k, grads.v, *Extras(sink_logits=grad_sink_logits, attn_mask=grads.attn_mask)


def sink_gradient(sink_logits: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is 0, so its gradient is `-weight * delta`, summed over the queries."""
    sinks = sink_logits.float()[:, None]
    weight = (sinks - lse).exp().masked_fill(sinks == torch.inf, 1.0)
    terms = torch.where(lse == -torch.inf, 0.0, -weight * delta).sum(-1)
    return (terms.sum(0) if terms.ndim == 2 else terms).to(sink_logits.dtype)
