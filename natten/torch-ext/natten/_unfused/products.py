"""The four kinds of product that the unfused functions are made of, and their derivatives.

Summing `weights[query, slot] * (a[query] . b[key in that slot])` gives a form that is linear in each of three tensors.
The first three kinds of product are its derivatives, so the gradients of each are the other two.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.arguments import Axis

SCORES = 0  # A score for each slot, from queries, keys and a bias table.
GATHER = 1  # A sum for each query, from weights and keys.
SCATTER = 2  # A sum for each key, from weights and queries.
TABLE = 3  # A sum for each entry of a bias table, from weights.


class Product(NamedTuple):
    """One kind of product over a window. Its operands are `[B, H, *grid, dim]` or `[B, H, *grid, slots]`."""

    kind: int
    axes: tuple[Axis, ...]
    hidden: float = 0.0  # The score in a causal window's slots after the query.

    def result(self, x: Tensor, y: Tensor | None) -> tuple[tuple[int, ...], torch.dtype]:
        """Return the shape and the dtype of the result for these operands."""
        windows = [axis.window for axis in self.axes]
        if y is None:
            return (x.shape[1], *[2 * window - 1 for window in windows]), torch.promote_types(x.dtype, torch.float32)
        return (*x.shape[:-1], math.prod(windows) if self.kind == SCORES else y.shape[-1]), x.dtype


class Recipe(NamedTuple):
    """The product that gives one gradient, and its operands."""

    kind: int
    x: Tensor
    y: Tensor | None


def save(ctx: Any, product: Product, x: Tensor, y: Tensor | None) -> None:
    """Keep what `differentiate` needs. Each operand's gradient needs only the other operand."""
    ctx.product = product
    x_needed, y_needed = ctx.needs_input_grad[:2]
    ctx.save_for_backward(x if y_needed else None, y if x_needed else None)


def differentiate(ctx: Any, grad: Tensor, multiply: Callable[..., Tensor]) -> tuple[Tensor | None, ...]:
    """Return the gradients of both operands and of the bias table."""
    kind, axes, _ = ctx.product
    x, y = ctx.saved_tensors
    if kind == TABLE:
        raise NotImplementedError("natten has no second-order derivatives through the gradient of rpb")
    recipes: dict[int, list[Recipe | None]] = {
        SCORES: [Recipe(GATHER, grad, y), Recipe(SCATTER, grad, x), Recipe(TABLE, grad, None)],
        GATHER: [Recipe(SCORES, grad, y), Recipe(SCATTER, x, grad), None],
        SCATTER: [Recipe(SCORES, y, grad), Recipe(GATHER, x, grad), None],
    }
    return tuple(
        multiply(Product(recipe.kind, axes), recipe.x, recipe.y) if recipe and needed else None
        for recipe, needed in zip(recipes[kind], ctx.needs_input_grad)
    )
