"""The forward pass of the modules, for any module that has the attributes of one of NATTEN's, from 0.14 on."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _compatibility, functional
from ._call.checks import check_grid_sizes, check_window

Method = TypeVar("Method", bound=Callable[..., Tensor])


def declares_only_x(method: Method) -> Method:
    """Leave the keywords of a `forward` out of its reported signature. They still work.

    `kernelize` refuses a layer whose `forward` has more or fewer parameters than the module's. One layer must serve
    both our modules and NATTEN's, which take only `x`.
    """
    signature = inspect.signature(method)
    module, x, *_ = signature.parameters.values()
    method.__signature__ = signature.replace(parameters=[module, x])  # type: ignore[attr-defined]
    return method


def forward(module: Any, x: Tensor, **options: Any) -> Tensor:
    """Project `[B, *grid, C]` to queries, keys and values, attend, and project the result.

    `options` are further arguments of `na2d`. One that is None is not used.
    """
    rank = getattr(module, "na_dim", x.ndim - 2)
    embed_dim = module.num_heads * module.head_dim
    if x.ndim != rank + 2 or x.shape[-1] != embed_dim:
        raise ValueError(f"x must have shape [batch, *grid, {embed_dim}] with {rank} grid axes, got {list(x.shape)}")

    legacy = _compatibility.read_legacy_attributes(module)
    window = {
        "kernel_size": _compatibility.with_depth(module.kernel_size, legacy.kernel_size_d),
        "stride": getattr(module, "stride", 1),
        "dilation": _compatibility.with_depth(module.dilation, legacy.dilation_d),
        "is_causal": getattr(module, "is_causal", False),
    }
    options["circular"] = getattr(module, "circular", None) or None
    grid = x.shape[1:-1]
    used = [name for name, option in options.items() if option is not None]
    if used and legacy.dropout_p:
        raise NotImplementedError(f"attn_drop above 0 takes the unfused operators in training, which lack {used[0]}")
    grid_sizes = options.get("grid_sizes")
    if legacy.pads:
        x = _compatibility.pad_to_window(x, check_window(rank, **window))
        _check_padding_is_harmless(used, padded=x.shape[1:-1] != grid)
    if grid_sizes is not None:  # A NaN outside would reach the gradients of the weights.
        outside = _outside(x, grid_sizes)
        x = x.masked_fill(outside, 0)

    q, k, v = module.qkv(x).unflatten(-1, (3, module.num_heads, module.head_dim)).unbind(-3)
    if legacy.dropout_p:
        out = _compatibility.attend_with_dropout(
            q,
            k,
            v,
            axes=check_window(rank, **window),
            softmax_scale=module.scale,
            rpb=legacy.rpb,
            dropout_p=legacy.dropout_p,
        )
    else:
        out = functional.neighborhood_attention_generic(
            q, k, v, **window, scale=module.scale, rpb=legacy.rpb, **options
        )

    if legacy.pads:
        out = _compatibility.crop_to_grid(out, grid)
    out = module.proj_drop(module.proj(out.flatten(-2)))
    return out if grid_sizes is None else out.masked_fill(outside, 0)


def _check_padding_is_harmless(used: list[str], padded: bool) -> None:
    """Refuse the options whose meaning would change if short inputs were padded with zeros that count as keys."""
    for name in used:
        if name == "grid_sizes" or (padded and name in ("circular", "key_padding_mask")):
            raise NotImplementedError(
                f"a module that was built with bias= pads inputs that are shorter than its window, which {name} does "
                "not allow for. Build it with rel_pos_bias= instead"
            )


def _outside(x: Tensor, grid_sizes: Tensor) -> Tensor:
    """Return `[B, *grid, 1]`, True outside each sample. A negative size marks nothing, so that its NaN shows."""
    rank = x.ndim - 2
    check_grid_sizes(grid_sizes, "x", x, rank)
    outside = x.new_zeros((), dtype=torch.bool)
    for axis in range(rank):
        places = torch.arange(x.shape[1 + axis], device=x.device).view(-1, *[1] * (rank - axis))
        outside = outside | (places >= grid_sizes[:, axis].view(-1, *[1] * (rank + 1)))
    return outside & (grid_sizes >= 0).all(1).view(-1, *[1] * (rank + 1))
