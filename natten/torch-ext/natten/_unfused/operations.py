"""Scores and aggregation for any number of axes: checks, the product, and the additional tokens."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._call.arguments import MAX_LENGTH, Axis
from .._call.checks import check_bias, check_dense, check_fit, check_same, check_supported, check_window
from .._common.torch_state import autocast
from .dispatch import multiply
from .products import GATHER, SCORES, Product

HEADS_FIRST = "natten's unfused ops take heads-first tensors, [batch, heads, *grid, dim]"


def scores(rank: int, query: Any, key: Any, extra: Any, rpb: Any, bias_name: str, *window: Any) -> Tensor:
    query, key, extra = autocast(query), autocast(key), autocast(extra)
    axes = _check(rank, "key", key, "query", query, "additional_keys", extra, *window)
    check_same("the head dim", "key", key.shape[-1], "query", query.shape[-1])
    if rpb is not None:
        if isinstance(rpb, Tensor) and rpb.ndim == rank + 1 and rpb.shape[0] != query.shape[1]:
            raise ValueError(f"{bias_name} has {rpb.shape[0]} heads, but query is {list(query.shape)}: {HEADS_FIRST}")
        check_bias(bias_name, rpb, query, query.shape[1], axes)
    near = multiply(Product(SCORES, axes, -math.inf), query, key, rpb)
    if extra is None:
        return near
    return torch.cat([near, (query.flatten(2, -2) @ extra.mT).view(*near.shape[:-1], extra.shape[2])], -1)


def aggregate(rank: int, attn: Any, value: Any, extra: Any, *window: Any) -> Tensor:
    value, extra = autocast(value), autocast(extra)
    if isinstance(attn, Tensor) and isinstance(value, Tensor) and attn.is_floating_point():
        attn = attn.to(value.dtype)  # A softmax is often taken in fp32.
    axes = _check(rank, "value", value, "attn", attn, "additional_values", extra, *window)
    slots, extras = math.prod([axis.window for axis in axes]), 0 if extra is None else extra.shape[2]
    if attn.shape[-1] != slots + extras:
        raise ValueError(
            f"attn must end in {slots} weights for kernel_size and {extras} for additional_values, "
            f"got shape {list(attn.shape)}"
        )
    if extra is None:
        return multiply(Product(GATHER, axes), attn, value)
    near, far = attn.split([slots, extras], -1)
    return multiply(Product(GATHER, axes), near, value) + (far.flatten(2, -2) @ extra).view(value.shape)


def _check(
    rank: int, name: str, x: Any, other_name: str, other: Any, extra_name: str, extra: Any, *window: Any
) -> tuple[Axis, ...]:
    """`x` holds the keys or values, and `window` is `(kernel_size, dilation, is_causal)`."""
    for label, each in ((other_name, other), (name, x)):
        check_dense(label, each)
        if each.ndim != rank + 3 or each.shape[1] == 0 or each.shape[-1] == 0:
            raise ValueError(f"{label} is {list(each.shape)} for a grid of {rank} axes: {HEADS_FIRST}")
    check_supported(name, x)
    check_same("batch, heads and grid", name, list(x.shape[:-1]), other_name, list(other.shape[:-1]))
    if extra is not None:
        check_dense(extra_name, extra)
        if extra.ndim != 4 or extra.shape[:2] != x.shape[:2] or extra.shape[3] != x.shape[-1]:
            raise ValueError(
                f"{extra_name} must be [{x.shape[0]}, {x.shape[1]}, tokens, {x.shape[-1]}], got {list(extra.shape)}"
            )
    for label, each in ((other_name, other), (extra_name, extra)):
        if each is not None:
            check_same("the dtype", label, each.dtype, name, x.dtype)
            check_same("the device", label, each.device, name, x.device)
    axes, grid = check_window(rank, window[0], 1, *window[1:]), x.shape[2:-1]
    for index, axis in enumerate(axes):
        if axis.window % 2 == 0:
            raise ValueError(f"kernel_size must be odd, but axis {index} has {axis.window}")
    if math.prod(grid) > MAX_LENGTH:
        raise ValueError(f"{name} has {math.prod(grid)} tokens, and the limit is {MAX_LENGTH}")
    check_fit(axes, grid, f". {name} is {list(x.shape)}, and {HEADS_FIRST}")
    return axes
