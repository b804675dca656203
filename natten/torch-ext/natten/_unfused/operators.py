"""The opaque operator for `torch.compile` and other tracers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._call.arguments import flatten_axes, unflatten_axes
from .._ops import add_op_namespace_prefix
from .calls import run
from .products import Product, differentiate, save


def multiply(product: Product, x: Tensor, y: Tensor | None, rpb: Tensor | None = None) -> Tensor:
    return operator(x, y, rpb, product.kind, flatten_axes(product.axes), product.hidden)


@torch.library.custom_op(add_op_namespace_prefix("product"), mutates_args=())
def operator(x: Tensor, y: Tensor | None, rpb: Tensor | None, kind: int, axes: list[int], hidden: float) -> Tensor:
    return run(_product(kind, axes, hidden), x, y, rpb)


@operator.register_fake
def _shape(x: Tensor, y: Tensor | None, rpb: Tensor | None, *settings: Any) -> Tensor:
    shape, dtype = _product(*settings).result(x, y)
    return x.new_empty(shape, dtype=dtype)


def _product(kind: int, axes: list[int], hidden: float) -> Product:
    return Product(kind, unflatten_axes(axes), hidden)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, y, _, kind, axes, hidden = inputs
    save(ctx, _product(kind, axes, hidden), x, y)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_y, grad_rpb = differentiate(ctx, grad, multiply)
    return grad_x, grad_y, grad_rpb, None, None, None


operator.register_autograd(_backward, setup_context=_setup_context)
