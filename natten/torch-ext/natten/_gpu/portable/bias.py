"""The small launches around a kernel that takes a position bias."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..._common import runtime
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import int64, pointer
from ..._common.runtime import TensorLayout
from ..._device.bias import BINS, COPIED, FINISHED, natten_bias_gradient, natten_bias_table
from ..shapes import Table

# Blocks that add to the gradient of a table with at most so many entries would queue for the same addresses.
CROWDED = 2**14
# Such a gradient has this many copies.
COPIES = 8
# An exact sum has 24 bits to spare, and a query is part of one term at most.
QUERIES_PER_COPY = 2**23


def bins_for(rpb: Tensor, q: Tensor, exact: bool) -> TensorLayout:
    """Return the layout of the sums for the bias's gradient. `exact` ones are integers, which add up in any order."""
    copies = max(COPIES if rpb.numel() <= CROWDED else 1, ceil_div(math.prod(q.shape[:-2]), QUERIES_PER_COPY))
    shape = len(rpb), copies, BINS.value if exact else 1, math.prod(rpb.shape[1:])
    return runtime.contiguous(shape, torch.int64 if exact else torch.float32)


class TableCopier:
    """Copies a bias like `rpb` into the table that a kernel reads."""

    def __init__(self, rpb: Tensor, table: Table) -> None:
        self.copy = runtime.contiguous((len(rpb) * table.length,), torch.float32)
        self.blocks = len(rpb) * ceil_div(table.length, COPIED.value)
        self.launcher = Launcher(
            natten_bias_table,
            table,
            rpb.device,
            rpb=pointer("rpb", rpb),
            table=pointer("table", self.copy),
            strides=tuple(map(int64, rpb.stride())),
        )

    def __call__(self, rpb: Any, stream: int) -> Tensor:
        table = runtime.allocate(*self.copy)
        self.launcher.run(self.blocks, stream, rpb=rpb, table=table)
        return table


class GradientFinisher:
    """Adds up the bins, and rounds them to the gradient of a bias like `rpb`."""

    def __init__(self, rpb: Tensor, bins: TensorLayout, table: Table) -> None:
        self.grad = runtime.contiguous(rpb.shape, rpb.dtype)
        self.blocks = len(rpb) * ceil_div(table.shape.size, FINISHED.value)
        self.launcher = Launcher(
            natten_bias_gradient,
            table,
            rpb.device,
            bins=pointer("bins", bins),
            grad=pointer("grad", self.grad),
        )

    def __call__(self, bins: Tensor, stream: int) -> Tensor:
        grad = runtime.allocate(*self.grad)
        self.launcher.run(self.blocks, stream, bins=bins, grad=grad)
        return grad
