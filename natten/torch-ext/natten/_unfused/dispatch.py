"""From a product to a backend, directly or through an operator, with gradients either way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._common.torch_state import needs_gradients, needs_operator, refuse_freed, refuse_tangents, refuse_transforms
from .calls import run
from .products import Product, differentiate, save

OPERAND_NAMES = ("query or attn", "key or value", "rpb")


def multiply(product: Product, x: Tensor, y: Tensor | None, rpb: Tensor | None = None) -> Tensor:
    operands = x, y, rpb
    refuse_tangents(zip(OPERAND_NAMES, operands), "natten's unfused attention")
    if not torch.compiler.is_compiling():
        refuse_transforms("natten's unfused attention")
    if needs_operator(operands):
        from . import operators  # This needs a build.

        return operators.multiply(product, x, y, rpb)
    refuse_freed(zip(OPERAND_NAMES, operands))
    if needs_gradients(operands):
        return _Multiply.apply(x, y, rpb, product)
    return run(product, x, y, rpb)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor | None, rpb: Tensor | None, product: Product) -> Tensor:
        save(ctx, product, x, y)
        return run(product, x, y, rpb)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *differentiate(ctx, grad, multiply), None
