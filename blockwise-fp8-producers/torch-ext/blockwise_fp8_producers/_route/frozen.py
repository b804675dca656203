"""The gradients of a product whose weight is frozen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd import refusing


def recorder(input_gradient: Callable[..., Tensor], refusal: str) -> Callable[..., None]:
    """Return the `record` of an operator that takes `input`, frozen operands, and maybe `bias`.

    The input's gradient is `input_gradient(grad, *frozen)`. Asking for a frozen operand's raises `refusal`.
    """

    def record(title: str, inputs: Mapping[str, Tensor], buffers: Mapping[str, Tensor], new: Sequence[Tensor]) -> None:
        (result,) = new
        frozen = [x for name, x in inputs.items() if name not in ("input", "bias")]
        tracked = [x for x in frozen if x.requires_grad]
        trained_weight = refusing(result.new_empty(()), refusal, tracked) if tracked else None
        finished = [result, *(x.detach() for x in frozen)]
        _History.apply(input_gradient, finished, inputs["input"], inputs.get("bias"), trained_weight)

    return record


class _History(torch.autograd.Function):
    """Gives a finished result its gradients. `trained_weight` stands for a weight that wants one, and refuses it."""

    @staticmethod
    def forward(
        ctx: Any,
        input_gradient: Callable[..., Tensor],
        finished: list[Tensor],
        input: Tensor,
        bias: Tensor | None,
        trained_weight: Tensor | None,
    ) -> Tensor:
        """The result and the frozen operands come in a list, where autograd does not take them for inputs."""
        result, *frozen = finished
        ctx.save_for_backward(*frozen)
        ctx.input_gradient = input_gradient
        ctx.bias_dtype = None if bias is None else bias.dtype
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *_, of_input, of_bias, of_weight = ctx.needs_input_grad
        grad_input = ctx.input_gradient(grad, *ctx.saved_tensors) if of_input else None
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype) if of_bias else None
        return None, None, grad_input, grad_bias, grad.sum() if of_weight else None
