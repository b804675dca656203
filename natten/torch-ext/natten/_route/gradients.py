"""What eager calls and the operators share of autograd: what is saved, and how it becomes gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._call.arguments import Inputs, Outcome, Spec, differentiated

Backward = Callable[[Spec, Inputs, Outcome], Sequence[Tensor]]


def save(ctx: Any, spec: Spec, inputs: Inputs, out: Tensor, stats: Tensor) -> None:
    ctx.spec = spec
    ctx.save_for_backward(*inputs, out, stats)
    ctx.set_materialize_grads(False)


def refuse_rounded() -> NoReturn:
    """Refuse the derivatives that the checks cannot see: those under transforms, and of a graph that was traced."""
    raise NotImplementedError('precision="fp8" has no derivatives: use torch.no_grad(), or detach the inputs')


def differentiate(
    ctx: Any,
    needed: Sequence[bool],
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    backward: Backward,
) -> tuple[Tensor | None, ...]:
    """Return a gradient, or None, for each field of `Inputs`. `needed` starts with a flag for each."""
    if ctx.spec.eight_bit:
        refuse_rounded()
    *tensors, out, stats = ctx.saved_tensors
    inputs = Inputs._make(tensors)
    spec = ctx.spec._replace(rpb_gradient=dict(zip(Inputs._fields, needed))["rpb"])
    outcome = Outcome(
        out=out,
        stats=stats,
        grad_out=torch.zeros_like(out) if grad_out is None else grad_out,
        grad_lse=grad_lse,
    )
    grads = dict(zip(differentiated(spec, inputs), backward(spec, inputs, outcome)))
    return tuple(map(grads.get, Inputs._fields))
