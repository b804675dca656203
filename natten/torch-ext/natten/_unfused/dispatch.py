"""From a product to a backend, directly or through an operator, with gradients either way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _calls, _cpu
from .._autograd import refuse_tangents
from .._dispatch import refuse_transforms
from . import cpu
from .products import Product, differentiate, save


def multiply(product: Product, x: Tensor, y: Tensor | None, rpb: Tensor | None = None) -> Tensor:
    given = [each for each in (x, y, rpb) if each is not None]
    if forward_ad._current_level >= 0:
        refuse_tangents((x, y, rpb))
    if not torch.compiler.is_compiling():
        refuse_transforms()
    if _calls.recorded() or not all(map(_calls.plain, given)):
        from . import library  # needs a build

        return library.multiply(product, x, y, rpb)
    _calls.refuse_freed(("query or attn", "key or value", "rpb"), (x, y, rpb))
    if torch.is_grad_enabled() and any(each.requires_grad for each in given):
        return _Multiply.apply(x, y, rpb, product)
    return run(product, x, y, rpb)


def run(product: Product, *tensors: Any) -> Tensor:
    if _calls.backend(tensors[0]) is _cpu:
        return cpu.multiply(product, *tensors)
    signature = product, *_calls.placement(tensors)
    call = _calls.known.get(signature)
    if call is None:
        from .launch import Call

        call = _calls.remember(signature, Call(product, *tensors[:2]))
    return call(*tensors)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor | None, rpb: Tensor | None, product: Product) -> Tensor:
        save(ctx, product, x, y)
        return run(product, x, y, rpb)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *differentiate(ctx, grad, multiply), None
