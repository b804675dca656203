"""Running a product on its backend, below autograd."""

from __future__ import annotations

from torch import Tensor

from .. import _cpu
from .._common import prepared
from .._route import calls
from . import cpu
from .products import Product


def run(product: Product, x: Tensor, y: Tensor | None, rpb: Tensor | None) -> Tensor:
    if calls.backend(x) is _cpu:
        return cpu.multiply(product, x, y, rpb)
    signature = product, *calls.placement((x, y, rpb))
    call = prepared.known.get(signature)
    if call is None:
        from .launch import Call  # This imports Triton, which CPU-only installations lack.

        call = prepared.remember(signature, Call(product, x, y))
    return call(x, y, rpb)
