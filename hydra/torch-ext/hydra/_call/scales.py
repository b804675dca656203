"""`k_scale` and `v_scale`, each of which is a tensor or a number."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .checks import check_scaled
from .scalars import positive


def split_scales(k_scale: Any, v_scale: Any) -> tuple[Any, Any, Any, Any]:
    """Return the two scales as tensors, and then as numbers, with None for what each is not."""
    if k_scale is None and v_scale is None:
        return None, None, None, None
    k_tensor, k_number = _tensor_or_number(k_scale)
    v_tensor, v_number = _tensor_or_number(v_scale)
    return k_tensor, v_tensor, k_number, v_number


def _tensor_or_number(scale: Any) -> tuple[Tensor | None, Any]:
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def check_numbers(k: Tensor, k_scale: float | None, v_scale: float | None) -> tuple[float, float]:
    """Check the scales that are numbers, and return them with 1 for an absent one."""
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if scale is not None:
            check_scaled(name, k)
    return positive("k_scale", k_scale, 1.0), positive("v_scale", v_scale, 1.0)


def scale_of(tensor: Tensor | None, number: float, rows: slice) -> Tensor:
    """Return the scale of these rows of the batch, as fp32 that broadcasts to `[rows, kv_heads]`."""
    if tensor is None:
        return torch.full((1, 1), number, dtype=torch.float32, device="cpu")
    return (tensor[rows] if tensor.ndim == 2 else tensor.reshape(1, -1)).float()
