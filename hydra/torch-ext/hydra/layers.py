"""A stateless layer for `kernels.kernelize`, which lends its `forward` to a module of the model."""

from __future__ import annotations

from typing import cast

from torch import Tensor, nn

from ._api.attention import hydra


class CausalAttention(nn.Module):
    """Calls `hydra` with the module's `scale` and `sliding_window`. The queries are the newest tokens of the keys."""

    has_backward = True
    can_torch_compile = True

    scale: float | None
    sliding_window: int | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return cast(Tensor, hydra(q, k, v, scale=self.scale, sliding_window=self.sliding_window))
