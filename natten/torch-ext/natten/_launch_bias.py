"""The small launches around a kernel that takes a position bias."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ._device.bias import BINS, COPIED, FINISHED, natten_bias_gradient, natten_bias_table
from ._launcher import Launcher, Parameter, Type, constants_of
from ._layouts import pointer_type
from ._plan import Table
from ._problem import ceil_div

# Blocks that add to a small table's gradient would queue for the same addresses, so it has several copies.
CROWDED, COPIES = 2**14, 8
# An exact sum has 24 bits to spare, and a query is part of one term at most.
QUERIES_PER_COPY = 2**23


def bins_for(rpb: Tensor, q: Tensor, exact: bool) -> tuple[tuple[int, ...], torch.dtype]:
    copies = max(COPIES if rpb.numel() <= CROWDED else 1, ceil_div(math.prod(q.shape[:-2]), QUERIES_PER_COPY))
    return (len(rpb), copies, BINS.value if exact else 1, rpb[0].numel()), torch.int64 if exact else torch.float32


def copy_table(rpb: Tensor, copy: Tensor, table: Table, stream: int) -> None:
    parameters = pointer_type(rpb, 1), pointer_type(copy, 1), (Type("i64"),) * rpb.ndim
    launcher = _launcher(natten_bias_table, parameters, table, rpb.device)
    launcher.launch(len(rpb) * ceil_div(table.length, COPIED.value), stream, (rpb, copy), (rpb.stride(),))


def finish_gradient(bins: Tensor, grad: Tensor, table: Table, stream: int) -> None:
    launcher = _launcher(natten_bias_gradient, (pointer_type(bins, 1), pointer_type(grad, 1)), table, grad.device)
    launcher.launch(len(grad) * ceil_div(table.shape.size, FINISHED.value), stream, (bins, grad), ())


@cache
def _launcher(kernel: Any, parameters: tuple[Parameter, ...], table: Table, device: torch.device) -> Launcher:
    return Launcher(kernel, parameters, constants_of(table))
