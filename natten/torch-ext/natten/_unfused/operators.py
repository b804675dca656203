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


operator.register_autograd(
    lambda ctx, grad: (*differentiate(ctx, grad, multiply), None, None, None),
    setup_context=lambda ctx, inputs, output: save(ctx, _product(*inputs[3:]), *inputs[:2]),
)
