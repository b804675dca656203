"""The CPU backend: one slot of every window at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._call.arguments import Axis
from .._cpu.attention import working_dtype
from .products import GATHER, SCATTER, SCORES, Product


class Slot(NamedTuple):
    """One slot of the window. Each field has an element for each query of the flattened grid."""

    keys: Tensor  # The key in the slot.
    entries: Tensor  # The pair's entry in the flattened bias table.
    hidden: Tensor  # Whether causality hides the key.


def multiply(product: Product, x: Tensor, y: Tensor | None, rpb: Tensor | None) -> Tensor:
    shape, dtype = product.result(x, y)
    grid = x.shape[2:-1]
    working = working_dtype(x)
    result = x.new_zeros(shape, dtype=working)
    target = result.flatten(1) if y is None else result.flatten(2, -2)
    x, y = (each.flatten(2, -2).to(working) for each in (x, x if y is None else y))
    for index, (keys, entries, hidden) in enumerate(_slots(product.axes, grid)):
        if product.kind == SCORES:
            scores = (x * y[:, :, keys]).sum(-1) + (0 if rpb is None else rpb.flatten(1)[:, entries])
            target[..., index] = scores.masked_fill_(hidden, product.hidden)
        elif product.kind == GATHER:
            target += (x[..., index, None] * y[:, :, keys]).masked_fill_(hidden[:, None], 0)
        elif product.kind == SCATTER:
            target.index_add_(2, keys, (x[..., index, None] * y).masked_fill_(hidden[:, None], 0))
        else:
            target.index_add_(1, entries, x[..., index].sum(0).masked_fill_(hidden, 0))
    return result.to(dtype)


def _slots(axes: tuple[Axis, ...], grid: torch.Size) -> Iterator[Slot]:
    """Yield the window's slots in row-major order."""
    for first, *others in itertools.product(*map(_slots_along, axes, grid)):
        keys, entries, hidden = first
        for axis, length, along in zip(axes[1:], grid[1:], others):
            keys = (keys[:, None] * length + along.keys).flatten()
            entries = (entries[:, None] * (2 * axis.window - 1) + along.entries).flatten()
            hidden = (hidden[:, None] | along.hidden).flatten()
        yield Slot(keys, entries, hidden)


def _slots_along(axis: Axis, length: int) -> Iterator[Slot]:
    token = torch.arange(length, device="cpu")
    # A window shifts at the borders, by how many tokens of its dilation group lie before and after the query.
    before = token // axis.dilation
    after = (length - 1 - token) // axis.dilation
    lag = (axis.window - 1 - after).clamp(min=axis.lag).minimum(before)
    for slot in range(axis.window):
        distance = slot - lag
        yield Slot(token + distance * axis.dilation, distance + axis.window - 1, (distance > 0) & axis.causal)
