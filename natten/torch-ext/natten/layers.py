"""A stateless layer for `kernels.kernelize`, which lends its `forward` to a module of the model."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .modules import _NeighborhoodAttention


class NeighborhoodAttention(nn.Module):
    """For a module with the attributes of NATTEN 0.21's `NeighborhoodAttention1D`, `2D` or `3D`."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, x: Tensor) -> Tensor:
        return _NeighborhoodAttention.forward(self, x)
