"""Reading the weight of a projection in place of calling it. It is read anew each time, so it is never stale."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._call.checks import FLOAT_DTYPES, FP8
from .torch_private import has_hooks
from .vouching import runs_own_forward

# Each class of projection that hydra knows, with its `forward` at that time. transformers' FP8 layer joins later.
FORWARDS: dict[type, Any] = {torch.nn.Linear: torch.nn.Linear.forward}


def is_readable(projection: Any, shape: tuple[int, int], device: torch.device) -> bool:
    """Return whether calling a module only multiplies by a weight of this shape, which lies whole on this device."""
    kind = type(projection)
    if kind not in FORWARDS or kind.forward is not FORWARDS[kind]:
        return False
    if has_hooks(projection) or not runs_own_forward(projection) or projection.bias is not None:
        return False
    weight = projection.weight
    if not lies_on(weight, device) or weight.shape != shape:
        return False
    if weight.dtype != FP8:
        return weight.dtype in FLOAT_DTYPES
    # With a static scale, the layer would also clip its input.
    if kind is torch.nn.Linear or projection.block_size is None or projection.activation_scale is not None:
        return False
    rows, columns = projection.block_size
    scales = projection.weight_scale_inv
    return lies_on(scales, device) and scales.ndim == 2 and (len(scales) * rows, scales.shape[1] * columns) == shape


def lies_on(weight: Any, device: torch.device) -> bool:
    """Return whether this is an ordinary tensor on a device. Sharded and quantised weights are often subclasses."""
    return type(weight) in (Tensor, torch.nn.Parameter) and weight.layout == torch.strided and weight.device == device


def weight_of(projection: Any, dtype: torch.dtype) -> Tensor:
    """Return the weight of a readable projection. One in FP8 is frozen, as it is in its own layer."""
    weight = projection.weight
    if weight.dtype != FP8:
        return weight.to(dtype)
    scales = projection.weight_scale_inv.detach().float()
    weight = weight.detach().to(dtype)
    blocks = weight.unflatten(1, (scales.shape[1], -1)).unflatten(0, (len(scales), -1))
    blocks.mul_(scales[:, None, :, None])  # The product is in fp32, and is rounded once.
    return weight
