"""The gradients of eager calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._call.arguments import Inputs, Outcome, Spec
from .._common.torch_state import in_forward_mode, is_transforming, needs_operator
from . import calls, transforms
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
        _, _, *needed = ctx.needs_input_grad
        return None, None, *differentiate(ctx, needed, grad_out, grad_lse, _backward)


def _backward(spec: Spec, inputs: Inputs, outcome: Outcome) -> Sequence[Tensor]:
    if torch.is_grad_enabled() or in_forward_mode() or is_transforming() or needs_operator((*inputs, *outcome)):
        return transforms.gradients(spec, inputs, outcome)
    return calls.backward(spec, inputs, outcome)
