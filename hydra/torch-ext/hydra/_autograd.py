"""Gradients: what eager calls and the operators share, and the eager route."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _dispatch
from ._arguments import Extras, Options, Outcome, Results
from ._routes import needs_operator

Backward = Callable[[Tensor, Tensor, Tensor, Extras, Options, Outcome], tuple[Tensor, ...]]


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, q: Tensor, k: Tensor, v: Tensor, *extras: Any) -> tuple[Tensor, Any]:
        results = _dispatch.eager(_dispatch.checked, q, k, v, Extras(*extras), options)
        save(ctx, (q, k, v, *extras), options, results)
        return results[:2]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        for grad in (d_out, d_lse) if forward_ad._current_level >= 0 else ():
            if grad is not None and forward_ad.unpack_dual(grad).tangent is not None:
                raise NotImplementedError("hydra has no forward-mode gradients")
        return None, *differentiate(ctx, d_out, d_lse, _eager_backward)


class _Gradients(torch.autograd.Function):
    """Takes q, k and v too, so that a second derivative raises even if `d_out` is a constant."""

    @staticmethod
    def forward(ctx: Any, extras: Extras, options: Options, q: Tensor, k: Tensor, v: Tensor, *outcome: Any) -> Any:
        return backward(q, k, v, extras, options, Outcome(*outcome))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        refuse_second_order()


def _eager_backward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> Any:
    if needs_operator(q, k, v, *outcome):
        from . import _library  # needs a build

        return _library.backward(q, k, v, extras, options, outcome)
    if not torch.is_grad_enabled():
        return backward(q, k, v, extras, options, outcome)
    return _Gradients.apply(extras, options, q, k, v, *outcome)


def backward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, and for each row `sum(d_out * out) - d_lse`."""
    q, k, v, out, stats, d_out = (x.resolve_neg() for x in (q, k, v, *outcome[:3]))
    d_lse = None if outcome.d_lse is None else outcome.d_lse.resolve_neg().contiguous()
    outcome = Outcome(out.contiguous(), stats.contiguous(), d_out, d_lse)
    return _dispatch.gradients(q, k, v, _dispatch.dense(extras), options, outcome)


def save(ctx: Any, tensors: tuple[Tensor | None, ...], options: Options, results: Results) -> None:
    ctx.options = options
    ctx.save_for_backward(*tensors, *results)
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, run: Backward) -> tuple[Tensor | None, ...]:
    """One entry for each of q, k, v and the extras."""
    q, k, v, *rest, out, lse, stats = ctx.saved_tensors
    # Autograd may stand for zeros by a tensor without memory.
    d_out, d_lse = (None if grad is None or grad._is_zerotensor() else grad for grad in (d_out, d_lse))
    extras = Extras(*rest)
    outcome = Outcome(out, stats, torch.zeros_like(out) if d_out is None else d_out, d_lse)
    dq, dk, dv, delta = run(q, k, v, extras, ctx.options, outcome)
    d_sinks = None
    if extras.sinks is not None:  # A sink is a key whose value is 0.
        weight = (extras.sinks.float()[:, None] - lse).exp()
        terms = torch.where(lse == -torch.inf, 0.0, -weight * delta).sum(-1)
        d_sinks = (terms.sum(0) if terms.ndim == 2 else terms).to(extras.sinks.dtype)
    return dq, dk, dv, *Extras(sinks=d_sinks)


def refuse_second_order(*_: Any) -> NoReturn:
    raise NotImplementedError("hydra has no second-order gradients")
