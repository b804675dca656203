"""Writing to the caller's buffer with torch, as freely as a kernel does."""

from __future__ import annotations

import torch
from torch import Tensor


def copy_into(out: Tensor, values: Tensor) -> Tensor:
    """Copy, in a backend below autograd. Outside inference mode, `copy_` writes an inference tensor and then raises."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return out.copy_(values)
    return out.copy_(values)
