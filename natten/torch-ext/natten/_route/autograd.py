"""The gradients of eager calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._call.arguments import Inputs, Outcome, Spec
from .._common.torch_state import needs_operator, refuse_second_order, refuse_tangents
from . import calls
from .gradients import differentiate, save


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, run: Callable[..., Any], *tensors: Any) -> tuple[Tensor, Any]:
        inputs = Inputs._make(tensors)
        out, lse, stats = run(inputs)
        save(ctx, spec, inputs, out, stats)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_tangents((("the output's gradient", grad_out), ("the lse's gradient", grad_lse)))
        _, _, *needed = ctx.needs_input_grad
        return None, None, *differentiate(ctx, needed, grad_out, grad_lse, _backward)


class _Backward(torch.autograd.Function):
    """Takes the records' tensors one by one too, so that a second derivative raises even for a constant `grad_out`."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, inputs: Inputs, outcome: Outcome, *_: Any) -> tuple[Tensor, ...]:
        return tuple(calls.backward(spec, inputs, outcome))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        refuse_second_order()


def _backward(spec: Spec, inputs: Inputs, outcome: Outcome) -> Sequence[Tensor]:
    if needs_operator((*inputs, *outcome)):
        from . import operators  # This needs a build.

        return operators.gradients(spec, inputs, outcome)
    if torch.is_grad_enabled():
        return _Backward.apply(spec, inputs, outcome, *inputs, *outcome)
    return calls.backward(spec, inputs, outcome)
