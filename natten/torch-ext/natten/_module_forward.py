"""The forward pass of the modules, for any module that has the attributes of one of NATTEN's, from 0.14 on."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from . import functional
from ._call.arguments import Axis
from ._call.checks import check_window
from ._module_legacy import with_depth


def forward(module: Any, x: Tensor) -> Tensor:
    heads, head_dim, rank = module.num_heads, module.head_dim, getattr(module, "na_dim", x.ndim - 2)
    if x.ndim != rank + 2 or x.shape[-1] != heads * head_dim:
        raise ValueError(
            f"x must have shape [batch, *grid, {heads * head_dim}] with {rank} grid axes, got {list(x.shape)}"
        )
    # A subclass of natten's own modules may use the old attributes' names for something else.
    old = module if getattr(module, "_legacy", True) else None
    kernel_size = with_depth(module.kernel_size, getattr(old, "kernel_size_d", None))
    dilation = with_depth(module.dilation, getattr(old, "dilation_d", None))
    window = kernel_size, getattr(module, "stride", 1), dilation, getattr(module, "is_causal", False)
    grid, rpb, rate = x.shape[1:-1], getattr(old, "rpb", None), _drop_rate(old)

    pads = getattr(old, "window_size", None) is not None  # the mark of NATTEN's modules up to 0.15
    if pads:
        x = _padded(x, check_window(rank, *window))
    q, k, v = module.qkv(x).unflatten(-1, (3, heads, head_dim)).unbind(-3)
    if rate:
        out = _with_dropout(q * module.scale, k, v, rpb, check_window(rank, *window), rate)
    else:
        out = functional.neighborhood_attention_generic(q, k, v, *window, module.scale, rpb=rpb)
    if pads:
        for index, length in enumerate(grid):
            out = out.narrow(1 + index, 0, length)
    return module.proj_drop(module.proj(out.flatten(-2)))


def check_droppable(axes: tuple[Axis, ...]) -> None:
    """Only the unfused operators show the weights."""
    for index, axis in enumerate(axes):
        if axis.window % 2 == 0 or axis.stride > 1:
            raise ValueError(
                f"attn_drop above 0 needs an odd kernel_size and no stride, but axis {index} has "
                f"kernel_size {axis.window} and stride {axis.stride}"
            )


def _drop_rate(module: Any) -> float:
    drop = getattr(module, "attn_drop", None)
    if isinstance(drop, nn.Dropout):
        return drop.p if drop.training else 0.0
    return drop if isinstance(drop, float) and module.training else 0.0


def _padded(x: Tensor, axes: tuple[Axis, ...]) -> Tensor:
    """With zeros at the far end of each axis that the window does not fit in. They count as keys."""
    amounts = [0, 0]
    for index in reversed(range(len(axes))):
        amounts += [0, max(axes[index].window * axes[index].dilation - x.shape[1 + index], 0)]
    return nn.functional.pad(x, amounts) if max(amounts) > 0 else x


def _with_dropout(q: Tensor, k: Tensor, v: Tensor, rpb: Tensor | None, axes: tuple[Axis, ...], rate: float) -> Tensor:
    check_droppable(axes)
    qk, av = (
        (functional.na1d_qk, functional.na1d_av),
        (functional.na2d_qk, functional.na2d_av),
        (functional.na3d_qk, functional.na3d_av),
    )[len(axes) - 1]
    sizes, _, dilation, causal, _ = zip(*axes)
    q, k, v = (x.movedim(-2, 1) for x in (q, k, v))
    weights = nn.functional.dropout(qk(q, k, sizes, dilation, is_causal=causal, rpb=rpb).softmax(-1), rate)
    return av(weights, v, sizes, dilation, is_causal=causal).movedim(1, -2)
