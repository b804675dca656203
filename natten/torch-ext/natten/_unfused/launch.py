"""The GPU backend of the unfused products. A prepared call serves operands that lie in memory alike."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._common import runtime
from .._common.launcher import Launcher
from .._common.parameters import pointer
from .._common.torch_state import tf32_allowed
from .._device.geometry import Grid
from .._device.unfused import natten_scores, natten_table_sums, natten_weighted_sums
from .._gpu.layouts import alignment_of, axis_sizes, check_blocks, count_boxes, offset_bound, strided
from .plan import plan
from .products import GATHER, SCATTER, SCORES, TABLE, Product

KERNELS = {
    SCORES: natten_scores,
    GATHER: natten_weighted_sums,
    SCATTER: natten_weighted_sums,
    TABLE: natten_table_sums,
}
# These parameters have a head dim. The other strided ones have a window's slots in its place.
TOKENS = ("q", "k", "tokens", "out")
# The kernels mark an offset as unwanted by subtracting this much for an axis, within 32 bits.
NEAR = 2**29


class Call:
    def __init__(self, product: Product, x: Tensor, y: Tensor | None) -> None:
        self.product = product
        self.device_index = x.get_device()
        self.gpu = runtime.describe(x.device)
        self.result = runtime.contiguous(*product.result(x, y))
        self.fp32 = x.dtype is torch.float32
        self.bindings: dict[bool, tuple[Launcher, int]] = {}  # The key is whether TF32 is allowed.

    def __call__(self, x: Tensor, y: Tensor | None, rpb: Tensor | None) -> Tensor:
        if self.device_index != runtime.current_device():
            with torch.cuda.device(self.device_index):
                return self(x, y, rpb)
        result = runtime.allocate(*self.result)
        if not x.numel():
            return result.zero_()
        if self.product.kind == SCORES:
            tensors = {"q": x, "k": y, "rpb": None if rpb is None else rpb.contiguous(), "scores": result}
        elif self.product.kind == TABLE:
            tensors = {"weights": x if len(x) == 1 else x.sum(0, keepdim=True, dtype=torch.float32), "table": result}
        else:
            tensors = {"weights": x, "tokens": y, "out": result}
        tf32 = self.fp32 and tf32_allowed()
        if tf32 not in self.bindings:
            self.bindings[tf32] = self._bind(tensors, tf32)
        launcher, blocks = self.bindings[tf32]
        launcher.run(blocks, runtime.current_stream(self.device_index), **tensors)
        return result

    def _bind(self, tensors: dict[str, Any], tf32: bool) -> tuple[Launcher, int]:
        """Return the launcher and its blocks. The operands have their heads first, and the kernels take them last."""
        kind = self.product.kind
        first = tensors["q" if kind == SCORES else "weights"]
        batch, heads, *lengths, _ = first.shape
        views = {name: x.movedim(1, -2) for name, x in tensors.items() if name not in ("rpb", "table")}
        alignment = min((alignment_of(x, x.element_size()) for name, x in views.items() if name in TOKENS), default=1)
        swept = views.get("k", views.get("tokens"))
        config = plan(
            self.product,
            dim=1 if swept is None else swept.shape[-1],
            element_size=first.element_size(),
            biased=tensors.get("rpb") is not None,
            dense=alignment > 1,
            heads_first=swept is not None and swept.stride(-2) < swept.stride(-3),
            far=any(offset_bound(x) >= NEAR for x in views.values()),
            tf32=tf32,
            gpu=self.gpu,
        )

        arguments: dict[str, Any] = {name: pointer(name, x) for name, x in tensors.items()}
        arguments |= {name: strided(name, x, alignment if name in TOKENS else 1) for name, x in views.items()}
        if kind == SCORES:
            arguments["hidden"] = float(self.product.hidden)
        axes = axis_sizes(self.product.axes, rows=lengths, columns=lengths, sides=config.rows.sides)
        grid = Grid(axes=axes, heads=heads, splits=None, sequences=None, row_offsets=None, column_offsets=None)
        blocks = tensors["table"].numel() if kind == TABLE else batch * heads * count_boxes(axes) * config.parts
        return Launcher(KERNELS[kind], config, first.device, grid=grid, **arguments), check_blocks(blocks, first)
