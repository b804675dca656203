"""A stateless layer for `kernels.kernelize`, which lends its `forward` to a module of the model."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from . import _module_forward


class NeighborhoodAttention(nn.Module):
    """This layer computes the forward pass of NATTEN's `NeighborhoodAttention1D`, `2D` or `3D`, from 0.14 on.

    It reads the attributes of the module that it is lent to, and applies its `rpb`, `attn_drop` and `circular` if
    it has them. A call takes the keywords that natten's own modules do.
    """

    has_backward = True
    can_torch_compile = True

    @_module_forward.declares_only_x
    def forward(self: Any, x: Tensor, **options: Tensor | None) -> Tensor:
        return _module_forward.forward(self, x, **options)
