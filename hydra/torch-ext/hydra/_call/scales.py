"""`k_scale` and `v_scale`, each of which is a tensor or a number."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .checks import check_scaled
from .scalars import positive


def split_scales(k_scale: Any, v_scale: Any) -> tuple[Any, Any, Any, Any]:
    """The two as tensors, then the two as numbers, with None for what each is not."""
    if k_scale is None is v_scale:
        return None, None, None, None
    k_tensor, k_number = (k_scale, None) if isinstance(k_scale, Tensor) else (None, k_scale)
    v_tensor, v_number = (v_scale, None) if isinstance(v_scale, Tensor) else (None, v_scale)
    return k_tensor, v_tensor, k_number, v_number


def check_numbers(k: Tensor, k_scale: float | None, v_scale: float | None) -> tuple[float, float]:
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if scale is not None:
            check_scaled(name, k)
    return positive("k_scale", k_scale, 1.0), positive("v_scale", v_scale, 1.0)


def scale_of(tensor: Tensor | None, number: float, rows: slice) -> Tensor:
    """For these rows of the batch, as fp32 that broadcasts to `[rows, kv_heads]`."""
    if tensor is None:
        return torch.full((1, 1), number, dtype=torch.float32, device="cpu")
    return (tensor[rows] if tensor.ndim == 2 else tensor.reshape(1, -1)).float()
