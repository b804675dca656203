"""Everything that programs and checkpoints made for NATTEN 0.17 and before need beyond the API of 0.21.

The sections hold the capability queries and switches, the old names of the unfused operators, the modules' old
keywords and checkpoints, and the forward pass of a module that has the old attributes.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from ._call.arguments import Axis
from ._call.checks import Sizes
from ._unfused.operations import HEADS_FIRST, Window, aggregate, scores
from .context import use_kv_parallelism_in_fused_na

Constructor = TypeVar("Constructor", bound=Callable[..., None])


# Capability queries and switches. k-diffusion calls `has_fused_na`, SegMAN `use_fused_na` and `use_gemm_na`, and
# StyleNAT `enable_fused_na`.


def has_cuda() -> bool:
    return torch.cuda.is_available()


def has_fused_na(device_index: Any = None) -> bool:
    """Return True, because the fused functions run on every device, the CPU included."""
    return True


def has_half(device_index: Any = None) -> bool:
    """Return True, because every backend takes fp16 and bf16."""
    return True


def has_gemm(device_index: Any = None) -> bool:
    """Return False, because the unfused operators have no GEMM backend to switch to, in any precision."""
    return False


has_fna = has_fused_na
has_bfloat = has_half
has_tf32_gemm = has_gemm
has_fp32_gemm = has_gemm
has_fp64_gemm = has_gemm


def use_fused_na(
    mode: bool = True,
    kv_parallel: bool = True,
    use_flex_attention: bool = False,
    force_flex_attention: bool = False,
) -> None:
    """Set the KV parallelism switch, as NATTEN 0.17 did. The modules stay fused, whatever `mode` is."""
    use_kv_parallelism_in_fused_na(mode and kv_parallel)


def enable_fused_na() -> None:
    use_fused_na(True)


def use_gemm_na(mode: bool = True) -> None:
    """Do nothing, because the unfused operators have no GEMM backend to switch to."""


# Old names of the unfused operators. transformers' DiNAT, allin1 and StyleNAT call the `natten*` ones, and AgileFormer
# calls `na2d_qk_with_bias`.


def na1d_qk_with_bias(
    query: Tensor,
    key: Tensor,
    bias: Tensor | None,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_keys: Tensor | None = None,
) -> Tensor:
    """Compute `na1d_qk` with `bias` as its `rpb`."""
    window = Window(rank=1, kernel_size=kernel_size, dilation=dilation)
    return scores(query, key, window, additional_keys=additional_keys, rpb=bias, rpb_name="bias")


def na2d_qk_with_bias(
    query: Tensor,
    key: Tensor,
    bias: Tensor | None,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    additional_keys: Tensor | None = None,
) -> Tensor:
    """Compute `na2d_qk` with `bias` as its `rpb`."""
    window = Window(rank=2, kernel_size=kernel_size, dilation=dilation)
    return scores(query, key, window, additional_keys=additional_keys, rpb=bias, rpb_name="bias")


def natten1dqkrpb(query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    """Compute `na1d_qk` with a position bias."""
    return scores(query, key, Window(rank=1, kernel_size=kernel_size, dilation=dilation), rpb=rpb)


def natten1dqk(query: Tensor, key: Tensor, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    """Compute `na1d_qk`."""
    return scores(query, key, Window(rank=1, kernel_size=kernel_size, dilation=dilation))


def natten1dav(attn: Tensor, value: Tensor, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    """Compute `na1d_av`."""
    return aggregate(attn, value, Window(rank=1, kernel_size=kernel_size, dilation=dilation))


def natten2dqkrpb(query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    """Compute `na2d_qk` with a position bias."""
    _check_not_transposed_heads_last(key)
    return scores(query, key, Window(rank=2, kernel_size=kernel_size, dilation=dilation), rpb=rpb)


def _check_not_transposed_heads_last(key: Any) -> None:
    """Refuse `[B, X, Y, H, D].transpose(1, 2)`, which DiNAT passes in transformers 5.

    If the grid is as wide as there are heads, only the strides tell it from a heads-first tensor: the axis that is
    taken for the heads lies between the two others in memory.
    """
    if not isinstance(key, Tensor) or key.layout != torch.strided or key.ndim != 5 or 1 in key.shape[1:4]:
        return
    if 0 < key.stride(3) < key.stride(1) < key.stride(2):
        raise ValueError(
            f"key has the strides of a [batch, x, y, heads, dim] tensor after transpose(1, 2), but {HEADS_FIRST}. "
            "Use permute(0, 3, 1, 2, 4), as DiNAT does in transformers 4.52. If the axes are right, "
            "pass key.contiguous()"
        )


def natten2dqk(query: Tensor, key: Tensor, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    """Compute `na2d_qk`."""
    return scores(query, key, Window(rank=2, kernel_size=kernel_size, dilation=dilation))


def natten2dav(attn: Tensor, value: Tensor, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    """Compute `na2d_av`."""
    return aggregate(attn, value, Window(rank=2, kernel_size=kernel_size, dilation=dilation))


def natten3dqkrpb(
    query: Tensor,
    key: Tensor,
    rpb: Tensor | None,
    kernel_size_d: int,
    kernel_size: int,
    dilation_d: int,
    dilation: int,
) -> Tensor:
    """Compute `na3d_qk` with a position bias. The arguments that end in `_d` are for the first axis."""
    window = _window_3d(kernel_size_d=kernel_size_d, kernel_size=kernel_size, dilation_d=dilation_d, dilation=dilation)
    return scores(query, key, window, rpb=rpb)


def natten3dqk(
    query: Tensor,
    key: Tensor,
    kernel_size_d: int,
    kernel_size: int,
    dilation_d: int,
    dilation: int,
) -> Tensor:
    """Compute `na3d_qk`. The arguments that end in `_d` are for the first axis."""
    window = _window_3d(kernel_size_d=kernel_size_d, kernel_size=kernel_size, dilation_d=dilation_d, dilation=dilation)
    return scores(query, key, window)


def natten3dav(
    attn: Tensor,
    value: Tensor,
    kernel_size_d: int,
    kernel_size: int,
    dilation_d: int,
    dilation: int,
) -> Tensor:
    """Compute `na3d_av`. The arguments that end in `_d` are for the first axis."""
    window = _window_3d(kernel_size_d=kernel_size_d, kernel_size=kernel_size, dilation_d=dilation_d, dilation=dilation)
    return aggregate(attn, value, window)


def _window_3d(*, kernel_size_d: int, kernel_size: int, dilation_d: int, dilation: int) -> Window:
    return Window(
        rank=3,
        kernel_size=(kernel_size_d, kernel_size, kernel_size),
        dilation=(dilation_d, dilation, dilation),
    )


# The modules' old keywords and checkpoints. OneFormer passes `attn_drop`, and its checkpoints hold an `rpb`.


class LegacyKeywords(NamedTuple):
    """These are the constructor's keywords that NATTEN 0.21 lacks. Each is None if the call left it out."""

    dim: int | None
    bias: bool | None
    rel_pos_bias: bool | None
    attn_drop: float | None
    kernel_size_d: int | None
    dilation_d: int | None

    def given(self) -> list[str]:
        """Return the names of the keywords that the call passed."""
        return [name for name, value in zip(self._fields, self) if value is not None]


def with_depth(size: Any, depth: Any) -> Any:
    """Join the size of the first axis, if there is one, to the size that NATTEN 0.15 has for the other two in 3-D."""
    return size if depth is None else (depth, size, size)


def check_aliases(keywords: LegacyKeywords, *, embed_dim: int | None, rank: int) -> None:
    """Check the keywords that stand for a part of `embed_dim`, `kernel_size` or `dilation`."""
    if keywords.dim is not None and embed_dim is not None:
        raise TypeError(f"dim is the old name of embed_dim: give only one, got {keywords.dim} and {embed_dim}")
    if rank != 3 and (keywords.kernel_size_d is not None or keywords.dilation_d is not None):
        raise TypeError(f"kernel_size_d and dilation_d are for 3 axes, and this module has {rank}")


def add_legacy_state(module: Any, keywords: LegacyKeywords, *, kernel_size: Sizes, axes: tuple[Axis, ...]) -> None:
    """Give a module the `rpb`, `attn_drop` and `window_size` that its old keywords ask for.

    `kernel_size` is the constructor's argument as it was passed, and `axes` is the checked window.
    """
    dropout_p = _check_attn_drop(keywords.attn_drop, axes)
    has_bias = _check_bias_keywords(keywords, kernel_size, axes)

    rpb = None
    if has_bias:
        rpb = nn.Parameter(torch.empty(module.num_heads, *[2 * axis.window - 1 for axis in axes]))
        nn.init.trunc_normal_(rpb, std=0.02)
    module.register_parameter("rpb", rpb)
    module.attn_drop = nn.Dropout(dropout_p)
    if keywords.bias is not None:
        module.window_size = tuple(axis.window * axis.dilation for axis in axes)
    module._legacy = True


def _check_attn_drop(attn_drop: Any, axes: tuple[Axis, ...]) -> float:
    if attn_drop is None:
        return 0.0
    if isinstance(attn_drop, bool) or not isinstance(attn_drop, Real) or not 0 <= float(attn_drop) <= 1:
        raise ValueError(f"attn_drop must be a number from 0 to 1, got {attn_drop!r}")
    if attn_drop:
        _check_dropout_window(axes)
    return float(attn_drop)


def _check_bias_keywords(keywords: LegacyKeywords, kernel_size: Sizes, axes: tuple[Axis, ...]) -> bool:
    """Return whether the module has a position bias, and raise if the call leaves that open."""
    bias = keywords.bias
    rel_pos_bias = keywords.rel_pos_bias
    for name, flag in (("bias", bias), ("rel_pos_bias", rel_pos_bias)):
        if flag not in (None, False, True):
            raise ValueError(f"{name} must be a bool, got {flag!r}")
    if bias is not None and rel_pos_bias is not None and bias != rel_pos_bias:
        raise ValueError(f"bias and rel_pos_bias both switch the position bias, but are {bias} and {rel_pos_bias}")
    if bias is not None or rel_pos_bias is not None:
        return bool(bias or rel_pos_bias)

    # Only the releases up to 0.15 had a bias by default, so a window that they lacked leaves nothing open.
    centered = all(axis.window % 2 == 1 and axis.stride == 1 and not axis.causal for axis in axes)
    if centered and isinstance(kernel_size, Integral):
        raise TypeError(
            f"a call with {' and '.join(keywords.given())} must also pass rel_pos_bias=, because the position bias was "
            "on by default up to NATTEN 0.15 and off in 0.17. Pass rel_pos_bias=True if the model's checkpoints hold "
            "an rpb, and rel_pos_bias=False if they do not. To also pad inputs that are shorter than the window, as "
            "0.15 did, pass bias= in its place"
        )
    return False


def warns_of_positional_stride(constructor: Constructor) -> Constructor:
    """Make a constructor warn of a call that has both an old keyword and a stride as its fourth positional argument.

    No release of NATTEN takes both, so such a call most likely means a dilation.
    """

    @functools.wraps(constructor)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        if len(args) == 4 and max(self.stride) > 1 and kwargs.keys() & {"bias", "rel_pos_bias", "attn_drop"}:
            message = (
                f"the fourth positional argument, {args[-1]}, is read as stride. Up to NATTEN 0.17 it was dilation: "
                "name it, as stride= or dilation="
            )
            warnings.warn(message, stacklevel=2)

    return cast(Constructor, checked)


def check_saved_bias(module: Any, key: str, saved: Any) -> None:
    """Raise if a checkpoint holds a position bias that the module has no place for.

    The error is raised here because some loaders only log the errors that a module hands them.
    """
    if not isinstance(saved, Tensor):
        return
    rpb = getattr(module, "rpb", None)
    # A sharded parameter may be empty until it is gathered.
    if rpb is not None and (rpb.shape == saved.shape or rpb.numel() == 0):
        return
    kernel_size = tuple((side + 1) // 2 for side in saved.shape[1:])
    if len(kernel_size) not in (1, 2, 3) or not all(side % 2 for side in saved.shape[1:]):
        raise RuntimeError(f"{key} must have shape [heads, 2 x kernel_size - 1, ...], got {list(saved.shape)}")
    present = "none" if rpb is None else f"one of shape {list(rpb.shape)}"
    raise RuntimeError(
        f"the checkpoint has a position bias, {key}, of shape {list(saved.shape)}, and this module has {present}. "
        f"Construct it as NeighborhoodAttention{len(kernel_size)}D({module.embed_dim}, num_heads={saved.shape[0]}, "
        f"kernel_size={kernel_size}, dilation=..., rel_pos_bias=True), or with bias=True to also pad short inputs as "
        "NATTEN 0.15 did. Name the dilation: the fourth positional argument is stride"
    )


# The forward pass of a module with the old attributes, whether it is natten's own or one that `kernelize` changed.


class LegacyAttributes(NamedTuple):
    """These are the parts of a forward pass that a module of NATTEN 0.21 lacks."""

    rpb: Tensor | None = None
    dropout_p: float = 0.0
    pads: bool = False
    kernel_size_d: int | None = None
    dilation_d: int | None = None


def read_legacy_attributes(module: Any) -> LegacyAttributes:
    # A subclass of natten's own modules may use the old attributes' names for something else.
    if not getattr(module, "_legacy", True):
        return LegacyAttributes()
    return LegacyAttributes(
        rpb=getattr(module, "rpb", None),
        dropout_p=_dropout_p(module),
        pads=getattr(module, "window_size", None) is not None,  # NATTEN's modules that pad have this attribute.
        kernel_size_d=getattr(module, "kernel_size_d", None),
        dilation_d=getattr(module, "dilation_d", None),
    )


def _dropout_p(module: Any) -> float:
    attn_drop = getattr(module, "attn_drop", None)
    if isinstance(attn_drop, nn.Dropout):
        return attn_drop.p if attn_drop.training else 0.0
    return attn_drop if isinstance(attn_drop, float) and module.training else 0.0


def pad_to_window(x: Tensor, axes: tuple[Axis, ...]) -> Tensor:
    """Append zeros to each axis of `[B, *grid, C]` that the window does not fit in. The new tokens count as keys."""
    padding = [0, 0]
    for index in reversed(range(len(axes))):
        missing = axes[index].window * axes[index].dilation - x.shape[1 + index]
        padding += [0, max(missing, 0)]
    return nn.functional.pad(x, padding) if max(padding) > 0 else x


def crop_to_grid(x: Tensor, grid: torch.Size) -> Tensor:
    """Remove the tokens that `pad_to_window` appended to a grid."""
    for index, length in enumerate(grid):
        x = x.narrow(1 + index, 0, length)
    return x


def attend_with_dropout(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    axes: tuple[Axis, ...],
    softmax_scale: float,
    rpb: Tensor | None,
    dropout_p: float,
) -> Tensor:
    """Attend over `[B, *grid, H, D]` with the unfused operators, and apply dropout to the weights between them."""
    _check_dropout_window(axes)
    window = Window(
        rank=len(axes),
        kernel_size=[axis.window for axis in axes],
        dilation=[axis.dilation for axis in axes],
        is_causal=[axis.causal for axis in axes],
    )
    q = (q * softmax_scale).movedim(-2, 1)
    k = k.movedim(-2, 1)
    v = v.movedim(-2, 1)
    weights = scores(q, k, window, rpb=rpb).softmax(-1)
    weights = nn.functional.dropout(weights, dropout_p)
    return aggregate(weights, v, window).movedim(1, -2)


def _check_dropout_window(axes: tuple[Axis, ...]) -> None:
    """Raise unless the unfused operators, which alone expose the attention weights, take this window."""
    for index, axis in enumerate(axes):
        if axis.window % 2 == 0 or axis.stride > 1:
            raise ValueError(
                f"attn_drop above 0 needs an odd kernel_size and no stride, but axis {index} has "
                f"kernel_size {axis.window} and stride {axis.stride}"
            )
