"""Attention layers, with the constructors and state-dict keys of NATTEN 0.21, and the keywords of earlier releases."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from . import _compatibility, _module_forward
from ._call.checks import Flags, Sizes, check_window

__all__ = ["NeighborhoodAttention1D", "NeighborhoodAttention2D", "NeighborhoodAttention3D"]


class _NeighborhoodAttention(nn.Module):
    na_dim: int
    # This is True for a module that was built with an old keyword. Pickled modules hold it under this name.
    _legacy = False
    # This has a flag for each axis if any of them wraps around.
    circular: Flags = False

    @_compatibility.warns_of_positional_stride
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
        circular: Flags = False,
        dim: int | None = None,
        bias: bool | None = None,
        rel_pos_bias: bool | None = None,
        attn_drop: float | None = None,
        kernel_size_d: int | None = None,
        dilation_d: int | None = None,
    ) -> None:
        """Build the layer. `embed_dim`, `num_heads` and `kernel_size` are required.

        The window arguments and `circular` are those of `na2d`. The rows of `qkv` are in the order
        `(3, num_heads, head_dim)`.

        The arguments from `dim` on are those of NATTEN 0.17 and before. Those releases disagree on whether there is a
        position bias by default, so a call that uses one of them must pass `rel_pos_bias` or `bias` if `kernel_size`
        is one odd int and the window has no stride and is not causal.

        Args:
            dim: The old name of `embed_dim`.
            rel_pos_bias: Whether the module has `rpb`, a trainable position bias.
            bias: Whether the module has `rpb`. With either value, the module also pads inputs that the window does
                not fit in with zeros, as NATTEN did up to 0.15.
            attn_drop: The probability of dropping an attention weight. Above 0, training stores the weights.
            kernel_size_d: In 3-D, the window of the first axis, beside one `kernel_size` for the other two.
            dilation_d: In 3-D, the dilation of the first axis, beside one `dilation` for the other two.
        """
        super().__init__()
        legacy = _compatibility.LegacyKeywords(
            dim=dim,
            bias=bias,
            rel_pos_bias=rel_pos_bias,
            attn_drop=attn_drop,
            kernel_size_d=kernel_size_d,
            dilation_d=dilation_d,
        )
        _compatibility.check_aliases(legacy, embed_dim=embed_dim, rank=self.na_dim)
        if embed_dim is None:
            embed_dim = dim
        if embed_dim is None or num_heads is None or kernel_size is None:
            raise TypeError(
                f"embed_dim, num_heads and kernel_size are required, got {embed_dim}, {num_heads} and {kernel_size}"
            )
        axes = check_window(
            self.na_dim,
            kernel_size=_compatibility.with_depth(kernel_size, kernel_size_d),
            stride=stride,
            dilation=_compatibility.with_depth(dilation, dilation_d),
            is_causal=is_causal,
            circular=circular,
        )
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads must be a positive divisor of embed_dim, got {num_heads} and {embed_dim}")

        self.kernel_size = tuple(axis.window for axis in axes)
        self.stride = tuple(axis.stride for axis in axes)
        self.dilation = tuple(axis.dilation for axis in axes)
        self.is_causal = tuple(axis.causal for axis in axes)
        if any(axis.circular for axis in axes):
            self.circular = tuple(axis.circular for axis in axes)
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.head_dim = embed_dim // num_heads
        self.scale = float(qk_scale or self.head_dim**-0.5)
        self.qkv = nn.Linear(embed_dim, 3 * embed_dim, bias=qkv_bias)
        self.proj = nn.Linear(embed_dim, embed_dim)
        self.proj_drop = nn.Dropout(proj_drop)
        if legacy.given():
            _compatibility.add_legacy_state(self, legacy, kernel_size=kernel_size, axes=axes)

    @_module_forward.declares_only_x
    def forward(
        self,
        x: Tensor,
        *,
        key_padding_mask: Tensor | None = None,
        grid_sizes: Tensor | None = None,
        additional_keys: Tensor | None = None,
        additional_values: Tensor | None = None,
        additional_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Attend over `[B, *grid, embed_dim]`. The other arguments are those of `na2d`.

        The additional keys and values are already projected, as `[B, N, num_heads, head_dim]`. With `grid_sizes`, the
        tokens of `x` outside a sample may hold anything, and their outputs are zeros.
        """
        return _module_forward.forward(
            self,
            x,
            key_padding_mask=key_padding_mask,
            grid_sizes=grid_sizes,
            additional_keys=additional_keys,
            additional_values=additional_values,
            additional_padding_mask=additional_padding_mask,
        )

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
        # The base class goes first, because it runs the hooks that may edit `state_dict`.
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        key = prefix + "rpb"
        if key in state_dict:
            _compatibility.check_saved_bias(self, key, state_dict[key])

    def extra_repr(self) -> str:
        names = ("num_heads", "head_dim", "kernel_size", "stride", "dilation", "is_causal")
        settings = [f"{name}={getattr(self, name)}" for name in names]
        if self.circular:
            settings.append(f"circular={self.circular}")
        if self._legacy and self.rpb is not None:
            settings.append("rel_pos_bias=True")
        return ", ".join(settings)


class NeighborhoodAttention1D(_NeighborhoodAttention):
    """This layer applies self-attention to `[B, N, embed_dim]`, between its input and output projections."""

    na_dim = 1


class NeighborhoodAttention2D(_NeighborhoodAttention):
    """This layer applies self-attention to `[B, X, Y, embed_dim]`, between its input and output projections."""

    na_dim = 2


class NeighborhoodAttention3D(_NeighborhoodAttention):
    """This layer applies self-attention to `[B, X, Y, Z, embed_dim]`, between its input and output projections."""

    na_dim = 3
