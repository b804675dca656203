"""What torch must know about each operator: a fake, which gives `torch.compile` the result's shape, and a gradient."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.library import register_autograd, register_fake

from ._checks import check_pair
from ._ops import add_op_namespace_prefix, ops


@register_fake(add_op_namespace_prefix("vector_add"))
def _(x: Tensor, y: Tensor) -> Tensor:
    check_pair(x, y)  # A real x comes here too if y is on the meta device.
    return x.new_empty(x.shape)


@register_fake(add_op_namespace_prefix("row_softmax"))
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@register_fake(add_op_namespace_prefix("transpose"))
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[1], x.shape[0])


def _vector_add_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    return grad, grad


def _save_output(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(output)


def _row_softmax_backward(ctx: Any, grad: Tensor) -> Tensor:
    out = ctx.saved_tensors[0].float()
    return (out * (grad - (grad * out).sum(1, keepdim=True))).to(grad.dtype)


def _transpose_backward(ctx: Any, grad: Tensor) -> Tensor:
    return ops.transpose(grad)


register_autograd(add_op_namespace_prefix("vector_add"), _vector_add_backward)
register_autograd(add_op_namespace_prefix("row_softmax"), _row_softmax_backward, setup_context=_save_output)
register_autograd(add_op_namespace_prefix("transpose"), _transpose_backward)
