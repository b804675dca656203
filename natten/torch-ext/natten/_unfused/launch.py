"""The GPU backend. A prepared call serves operands that lie in memory alike."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from .._device.unfused import natten_scores, natten_table_sums, natten_weighted_sums
from .._launcher import Launcher, Type, launcher_for
from .._layouts import alignment_of, count_blocks, pointer_type, reach, stride_types, strides_of
from .._problem import ceil_div
from .plan import plan
from .products import SCORES, TABLE, Product

# The kernels mark an offset as unwanted by subtracting this much for an axis, within 32 bits.
NEAR = 2**29


class Call:
    def __init__(self, product: Product, x: Tensor, y: Tensor | None) -> None:
        self.product, self.index, self.gpu = product, x.get_device(), _runtime.describe(x.device)
        self.result, self.fp32 = _runtime.dense(*product.result(x, y)), x.dtype is torch.float32
        self.bindings: dict[bool, tuple[Launcher, int, tuple[object, ...]]] = {}

    def __call__(self, x: Tensor, y: Tensor | None, rpb: Tensor | None) -> Tensor:
        if self.index != _runtime.current_device():
            with torch.cuda.device(self.index):
                return self(x, y, rpb)
        kind, result = self.product.kind, _runtime.allocate(*self.result)
        if not x.numel():
            return result.zero_()
        if kind == TABLE:
            tensors: Any = x if len(x) == 1 else x.sum(0, keepdim=True, dtype=torch.float32), result
        else:
            tensors = (x, y, None if rpb is None else rpb.contiguous(), result) if kind == SCORES else (x, y, result)
        tf32 = self.fp32 and _runtime.tf32_allowed()
        if tf32 not in self.bindings:
            self.bindings[tf32] = self.bind(tensors, tf32)
        launcher, blocks, rest = self.bindings[tf32]
        launcher.launch(blocks, _runtime.current_stream(self.index), tensors, rest)
        return result

    def bind(self, tensors: tuple[Any, ...], tf32: bool) -> tuple[Launcher, int, tuple[object, ...]]:
        """A kernel takes tensors, their strides with heads after the grid, the axes, and perhaps scalars."""
        kind, (batch, heads, *grid, _) = self.product.kind, tensors[0].shape
        kernel = {SCORES: natten_scores, TABLE: natten_table_sums}.get(kind, natten_weighted_sums)
        given = {name: x.movedim(1, -2) for name, x in zip(kernel.arg_names, tensors) if name not in ("rpb", "table")}
        tokens = {name: x for name, x in given.items() if name in ("q", "k", "tokens", "out")}
        alignment = min((alignment_of(x, x.element_size()) for x in tokens.values()), default=1)
        swept = given.get("k", given.get("tokens"))
        dim, heads_first = (1, False) if swept is None else (swept.shape[-1], swept.stride(-2) < swept.stride(-3))
        far = any(reach(x, strides_of(x)) >= NEAR for x in given.values())
        size, biased = tensors[0].element_size(), kind == SCORES and tensors[2] is not None
        variant = plan(self.product, dim, size, biased, alignment > 1, heads_first, far, tf32, self.gpu)

        axes = tuple(
            (length, length, axis.window, axis.dilation, ceil_div(ceil_div(length, axis.dilation), side))
            for length, axis, side in zip(grid, self.product.axes, variant.rows.sides)
        )
        boxes = math.prod(dilation * tiles for *_, dilation, tiles in axes)
        blocks = tensors[-1].numel() if kind == TABLE else batch * heads * boxes * variant.parts
        strides = {name: strides_of(x) for name, x in given.items()}
        divisors, integer = dict.fromkeys(tokens, alignment), Type("i32")
        scalars = {SCORES: (heads, self.product.hidden), TABLE: ()}.get(kind, (heads,))
        parameters = (
            *(pointer_type(x, divisors.get(name, 1)) for name, x in zip(kernel.arg_names, tensors)),
            *(stride_types(strides[name], divisors.get(name, 1)) for name in given),
            ((integer,) * 5,) * len(axes),
            *(integer, Type("fp32"))[: len(scalars)],
        )
        launcher = launcher_for(kernel, parameters, variant, tensors[0].device)
        return launcher, count_blocks(blocks, tensors[0]), (*strides.values(), axes, *scalars)
