"""Scores and aggregation for any number of axes: checks, the product, and the additional tokens."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.arguments import MAX_LENGTH, Axis
from .._call.checks import check_bias, check_dense, check_fit, check_same, check_supported, check_window
from .._common.torch_state import autocast
from .dispatch import multiply
from .products import GATHER, SCORES, Product

HEADS_FIRST = "natten's unfused ops take heads-first tensors, [batch, heads, *grid, dim]"


class Window(NamedTuple):
    """These are a call's window arguments before their checks. `rank` is the number of grid axes."""

    rank: int
    kernel_size: Any
    dilation: Any
    is_causal: Any = False


def scores(
    query: Any,
    key: Any,
    window: Window,
    *,
    additional_keys: Any = None,
    rpb: Any = None,
    rpb_name: str = "rpb",
) -> Tensor:
    """Multiply each query with the keys of its window and the additional keys. Errors call the bias `rpb_name`."""
    query = autocast(query)
    key = autocast(key)
    additional_keys = autocast(additional_keys)

    _check_operands("key", key, other_name="query", other=query, rank=window.rank)
    _check_additional("additional_keys", additional_keys, like_name="key", like=key)
    axes = _check_window(window, "key", key)
    check_same("the head dim", "key", key.shape[-1], "query", query.shape[-1])
    if rpb is not None:
        heads = query.shape[1]
        if isinstance(rpb, Tensor) and rpb.ndim == window.rank + 1 and rpb.shape[0] != heads:
            raise ValueError(f"{rpb_name} has {rpb.shape[0]} heads, but query is {list(query.shape)}: {HEADS_FIRST}")
        check_bias(rpb_name, rpb, query, heads=heads, axes=axes)

    window_scores = multiply(Product(SCORES, axes, -math.inf), query, key, rpb)
    if additional_keys is None:
        return window_scores
    additional_scores = query.flatten(2, -2) @ additional_keys.mT
    additional_scores = additional_scores.view(*window_scores.shape[:-1], additional_keys.shape[2])
    return torch.cat([window_scores, additional_scores], dim=-1)


def aggregate(attn: Any, value: Any, window: Window, *, additional_values: Any = None) -> Tensor:
    """Sum the values of each query's window and the additional values, weighted by `attn`."""
    value = autocast(value)
    additional_values = autocast(additional_values)
    if isinstance(attn, Tensor) and isinstance(value, Tensor) and attn.is_floating_point():
        attn = attn.to(value.dtype)  # A softmax is often taken in fp32.

    _check_operands("value", value, other_name="attn", other=attn, rank=window.rank)
    _check_additional("additional_values", additional_values, like_name="value", like=value)
    axes = _check_window(window, "value", value)
    num_slots = math.prod([axis.window for axis in axes])
    num_additional = 0 if additional_values is None else additional_values.shape[2]
    if attn.shape[-1] != num_slots + num_additional:
        raise ValueError(
            f"attn must end in {num_slots} weights for kernel_size and {num_additional} for additional_values, "
            f"got shape {list(attn.shape)}"
        )

    if additional_values is None:
        return multiply(Product(GATHER, axes), attn, value)
    window_weights, additional_weights = attn.split([num_slots, num_additional], dim=-1)
    window_sums = multiply(Product(GATHER, axes), window_weights, value)
    additional_sums = additional_weights.flatten(2, -2) @ additional_values
    return window_sums + additional_sums.view(value.shape)


def _check_operands(name: str, x: Any, *, other_name: str, other: Any, rank: int) -> None:
    """Check the keys or values, `x`, together with the queries or weights that they are multiplied with."""
    for label, operand in ((other_name, other), (name, x)):
        check_dense(label, operand)
        if operand.ndim != rank + 3 or operand.shape[1] == 0 or operand.shape[-1] == 0:
            raise ValueError(f"{label} is {list(operand.shape)} for a grid of {rank} axes: {HEADS_FIRST}")
    check_supported(name, x)
    check_same("batch, heads and grid", name, list(x.shape[:-1]), other_name, list(other.shape[:-1]))
    check_same("the dtype", other_name, other.dtype, name, x.dtype)
    check_same("the device", other_name, other.device, name, x.device)


def _check_additional(name: str, additional: Any, *, like_name: str, like: Tensor) -> None:
    """Check the additional keys or values, if there are any, against those of the grid."""
    if additional is None:
        return
    check_dense(name, additional)
    if additional.ndim != 4 or additional.shape[:2] != like.shape[:2] or additional.shape[3] != like.shape[-1]:
        raise ValueError(
            f"{name} must be [{like.shape[0]}, {like.shape[1]}, tokens, {like.shape[-1]}], got {list(additional.shape)}"
        )
    check_same("the dtype", name, additional.dtype, like_name, like.dtype)
    check_same("the device", name, additional.device, like_name, like.device)


def _check_window(window: Window, name: str, x: Tensor) -> tuple[Axis, ...]:
    """Return the axes of a window that is odd and fits in the grid of the keys or values, `x`."""
    axes = check_window(
        window.rank,
        kernel_size=window.kernel_size,
        stride=1,
        dilation=window.dilation,
        is_causal=window.is_causal,
    )
    for index, axis in enumerate(axes):
        if axis.window % 2 == 0:
            raise ValueError(f"kernel_size must be odd, but axis {index} has {axis.window}")
    grid = x.shape[2:-1]
    if math.prod(grid) > MAX_LENGTH:
        raise ValueError(f"{name} has {math.prod(grid)} tokens, and the limit is {MAX_LENGTH}")
    check_fit(axes, grid, hint=f". {name} is {list(x.shape)}, and {HEADS_FIRST}")
    return axes
