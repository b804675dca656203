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
        # These import Triton, which CPU-only installations lack. Threads must not enter `_gpu` by different modules.
        from .. import _gpu  # noqa: F401
        from .launch import Call

        call = prepared.remember(signature, Call(product, x, y))
    return call(x, y, rpb)
