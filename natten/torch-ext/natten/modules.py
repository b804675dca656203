"""Attention layers, with the constructors and state-dict keys of NATTEN 0.21."""

from __future__ import annotations

from torch import Tensor, nn

from ._checks import check_window
from .functional import Flags, Sizes, neighborhood_attention_generic

__all__ = ["NeighborhoodAttention1D", "NeighborhoodAttention2D", "NeighborhoodAttention3D"]


class _NeighborhoodAttention(nn.Module):
    na_dim: int

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kernel_size: Sizes,
        stride: Sizes | None = 1,
        dilation: Sizes | None = 1,
        is_causal: Flags = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        proj_drop: float = 0.0,
    ) -> None:
        """The window arguments are those of `na2d`. The rows of `qkv` are ordered `(3, num_heads, head_dim)`."""
        super().__init__()
        axes = check_window(self.na_dim, kernel_size, stride, dilation, is_causal)
        self.kernel_size, self.stride, self.dilation, self.is_causal, _ = zip(*axes)
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads must be a positive divisor of embed_dim, got {num_heads} and {embed_dim}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.scale = float(qk_scale or self.head_dim**-0.5)
        self.qkv = nn.Linear(embed_dim, 3 * embed_dim, bias=qkv_bias)
        self.proj = nn.Linear(embed_dim, embed_dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != self.na_dim + 2 or x.shape[-1] != self.embed_dim:
            raise ValueError(
                f"x must have shape [batch, *grid, {self.embed_dim}] with {self.na_dim} grid axes, got {list(x.shape)}"
            )
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim)).unbind(-3)
        window = self.kernel_size, self.stride, self.dilation, self.is_causal
        return self.proj_drop(self.proj(neighborhood_attention_generic(q, k, v, *window, self.scale).flatten(-2)))

    def extra_repr(self) -> str:
        names = "num_heads", "head_dim", "kernel_size", "stride", "dilation", "is_causal"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class NeighborhoodAttention1D(_NeighborhoodAttention):
    """Self-attention over `[B, N, embed_dim]`, between its input and output projections."""

    na_dim = 1


class NeighborhoodAttention2D(_NeighborhoodAttention):
    """Self-attention over `[B, X, Y, embed_dim]`, between its input and output projections."""

    na_dim = 2


class NeighborhoodAttention3D(_NeighborhoodAttention):
    """Self-attention over `[B, X, Y, Z, embed_dim]`, between its input and output projections."""

    na_dim = 3
