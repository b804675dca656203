"""Attention layers, with the constructors and state-dict keys of NATTEN 0.21, and the keywords of earlier releases."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from . import _module_forward
from ._call.checks import Flags, Sizes, check_window
from ._module_legacy import Legacy, check_saved_bias, read_keywords, warns_of_positional_stride, with_depth

__all__ = ["NeighborhoodAttention1D", "NeighborhoodAttention2D", "NeighborhoodAttention3D"]


class _NeighborhoodAttention(nn.Module):
    na_dim: int
    _legacy = _bias_is_a_guess = False

    @warns_of_positional_stride
    def __init__(
        self,
        embed_dim: int | None = None,
        num_heads: int | None = None,
        kernel_size: Sizes | None = None,
        stride: Sizes | None = 1,
        dilation: Sizes | None = 1,
        is_causal: Flags = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        proj_drop: float = 0.0,
        *,
        dim: int | None = None,
        bias: bool | None = None,
        rel_pos_bias: bool | None = None,
        attn_drop: float | None = None,
        kernel_size_d: int | None = None,
        dilation_d: int | None = None,
    ) -> None:
        """The window arguments are those of `na2d`. The rows of `qkv` are ordered `(3, num_heads, head_dim)`.

        The first three arguments are required. The keyword-only ones are those of NATTEN 0.17 and before.

        Args:
            dim: In place of `embed_dim`.
            rel_pos_bias: Whether to have `rpb`, a trainable position bias.
            bias: The same, and inputs that the window does not fit in are padded with zeros, as up to 0.15. With
                neither, a call with `dim` or `attn_drop` gets both if `kernel_size` is one odd int, and the window
                has no stride and is not causal. That bias starts at zero, and a checkpoint may lack it.
            attn_drop: Dropout on the attention weights. Above 0, training stores them.
            kernel_size_d: In 3-D, the first axis's window, beside one `kernel_size` for the other two.
            dilation_d: The same for `dilation`.
        """
        super().__init__()
        if dim is not None and embed_dim is not None:
            raise TypeError(f"dim is the old name of embed_dim: give only one, got {dim} and {embed_dim}")
        embed_dim = dim if embed_dim is None else embed_dim
        if embed_dim is None or num_heads is None or kernel_size is None:
            raise TypeError(
                f"embed_dim, num_heads and kernel_size are required, got {embed_dim}, {num_heads} and {kernel_size}"
            )
        deep = kernel_size_d is not None or dilation_d is not None
        if deep and self.na_dim != 3:
            raise TypeError(f"kernel_size_d and dilation_d are for 3 axes, and this module has {self.na_dim}")
        sizes, gaps = with_depth(kernel_size, kernel_size_d), with_depth(dilation, dilation_d)
        axes = check_window(self.na_dim, sizes, stride, gaps, is_causal)
        self.kernel_size, self.stride, self.dilation, self.is_causal, _ = zip(*axes)
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads must be a positive divisor of embed_dim, got {num_heads} and {embed_dim}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.scale = float(qk_scale or self.head_dim**-0.5)
        self.qkv = nn.Linear(embed_dim, 3 * embed_dim, bias=qkv_bias)
        self.proj = nn.Linear(embed_dim, embed_dim)
        self.proj_drop = nn.Dropout(proj_drop)
        if legacy := read_keywords(kernel_size, axes, deep or dim is not None, bias, rel_pos_bias, attn_drop):
            if legacy.attn_drop:
                _module_forward.check_droppable(axes)
            self._add_legacy_state(legacy)

    def _add_legacy_state(self, legacy: Legacy) -> None:
        table = torch.zeros(self.num_heads, *(2 * size - 1 for size in self.kernel_size))
        if legacy.bias and not legacy.bias_is_a_guess:
            nn.init.trunc_normal_(table, std=0.02)
        self.register_parameter("rpb", nn.Parameter(table) if legacy.bias else None)
        self._legacy, self._bias_is_a_guess = True, legacy.bias_is_a_guess
        self.attn_drop = nn.Dropout(legacy.attn_drop)
        if legacy.pads:
            self.window_size = tuple(size * gap for size, gap in zip(self.kernel_size, self.dilation))

    def forward(self, x: Tensor) -> Tensor:
        return _module_forward.forward(self, x)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # First, because it runs the hooks that may edit `state_dict`.
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        key = prefix + "rpb"
        if key in state_dict:
            check_saved_bias(self, key, state_dict[key])
        elif self._bias_is_a_guess and key in missing_keys and prefix + "qkv.weight" in state_dict:
            # Saved without a bias, which a table of zeros equals. Any other is left: it may be from another shard.
            table = self.get_parameter("rpb")
            if table.is_meta and local_metadata.get("assign_to_params_buffers"):
                zeros = state_dict[prefix + "qkv.weight"].new_zeros(table.shape)
                table = self.rpb = nn.Parameter(zeros, table.requires_grad)
            if not table.is_meta and not table.any():
                missing_keys.remove(key)

    def extra_repr(self) -> str:
        names = "num_heads", "head_dim", "kernel_size", "stride", "dilation", "is_causal"
        bias = ", rel_pos_bias=True" if self._legacy and self.rpb is not None else ""
        return ", ".join(f"{name}={getattr(self, name)}" for name in names) + bias


class NeighborhoodAttention1D(_NeighborhoodAttention):
    """Self-attention over `[B, N, embed_dim]`, between its input and output projections."""

    na_dim = 1


class NeighborhoodAttention2D(_NeighborhoodAttention):
    """Self-attention over `[B, X, Y, embed_dim]`, between its input and output projections."""

    na_dim = 2


class NeighborhoodAttention3D(_NeighborhoodAttention):
    """Self-attention over `[B, X, Y, Z, embed_dim]`, between its input and output projections."""

    na_dim = 3
