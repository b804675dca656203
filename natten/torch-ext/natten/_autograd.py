"""Gradients of eager calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _calls
from ._problem import Inputs, Outcome, Spec, differentiated

FIELDS, RPB = len(Inputs._fields), Inputs._fields.index("rpb")


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, run: Callable[..., Any], *tensors: Tensor | None) -> tuple[Tensor, Any]:
        out, lse, stats = run(tensors)
        save(ctx, spec, tensors, (out, stats))
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        if forward_ad._current_level >= 0:
            refuse_tangents((grad_out, grad_lse))
        return None, None, *differentiate(ctx, ctx.needs_input_grad[2:], grad_out, grad_lse, _gradients)


class _Gradients(torch.autograd.Function):
    """Takes q, k and v too, so that a second derivative raises even if `grad_out` is a constant."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(_calls.backward(spec, Inputs(*tensors[:FIELDS]), Outcome(*tensors[FIELDS:])))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        refuse_second_order()


def _gradients(spec: Spec, inputs: Inputs, outcome: Outcome) -> Any:
    if _calls.recorded() or not all(x is None or _calls.plain(x) for x in (*inputs, *outcome)):
        from . import _library

        return _library.gradients(spec, inputs, outcome)
    if torch.is_grad_enabled():
        return _Gradients.apply(spec, *inputs, *outcome)
    return _calls.backward(spec, inputs, outcome)


def save(ctx: Any, spec: Spec, inputs: tuple[Tensor | None, ...], results: tuple[Tensor, Tensor]) -> None:
    """`results` are the output and the stats."""
    ctx.spec = spec
    ctx.save_for_backward(*inputs, *results)
    ctx.set_materialize_grads(False)


def differentiate(
    ctx: Any,
    needed: tuple[bool, ...],
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    gradients: Callable[[Spec, Inputs, Outcome], Any],
) -> tuple[Tensor | None, ...]:
    """One entry for each field of `Inputs`, as in `needed`."""
    *tensors, out, stats = ctx.saved_tensors
    spec, inputs = ctx.spec._replace(rpb_gradient=True) if needed[RPB] else ctx.spec, Inputs(*tensors)
    outcome = Outcome(out, stats, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)
    grads = dict(zip(differentiated(spec, inputs), gradients(spec, inputs, outcome)))
    return tuple(map(grads.get, Inputs._fields))


def refuse_second_order(*_: Any) -> NoReturn:
    raise NotImplementedError("natten has no second-order derivatives")


def refuse_tangents(tensors: tuple[Any, ...]) -> None:
    for x in tensors:
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError("natten has no forward-mode derivatives")
