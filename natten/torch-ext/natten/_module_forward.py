"""The forward pass of the modules, for any module that has the attributes of one of NATTEN's, from 0.14 on."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from . import _compatibility, functional
from ._call.checks import check_window


def forward(module: Any, x: Tensor) -> Tensor:
    """Project `[B, *grid, C]` to queries, keys and values, attend, and project the result."""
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
    grid = x.shape[1:-1]
    if legacy.pads:
        x = _compatibility.pad_to_window(x, check_window(rank, **window))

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
        out = functional.neighborhood_attention_generic(q, k, v, **window, scale=module.scale, rpb=legacy.rpb)

    if legacy.pads:
        out = _compatibility.crop_to_grid(out, grid)
    return module.proj_drop(module.proj(out.flatten(-2)))
